import torch

from lightning_hacks.watch.arrays import host_copy, on_one_device


def test_parts_from_several_devices_can_be_joined():
    joined = torch.stack(on_one_device([torch.zeros((), device="meta"), torch.ones(())]))
    assert joined.is_meta and joined.shape == (2,)


def test_a_host_copy_made_during_validation_is_an_ordinary_tensor_of_its_own():
    with torch.inference_mode():
        batch = {"x": torch.ones(3)}
        copy = host_copy(batch)
        batch["x"].zero_()
    assert not copy["x"].is_inference() and copy["x"].tolist() == [1, 1, 1]
