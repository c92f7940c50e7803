# A freezing schedule: the head alone for five epochs, then the backbone too, at a tenth of the rate.
#   lightning-hacks fit --config configs/freezing.yaml
seed_everything: 0
model:
  class_path: lightning_hacks.demo.models.PretrainedClassifier
  init_args:
    lr: 0.003
data:
  class_path: lightning_hacks.demo.data.TransferDigits
trainer:
  max_epochs: 15
  log_every_n_steps: 10
  callbacks:
    - class_path: lightning.pytorch.callbacks.BackboneFinetuning
      init_args:
        unfreeze_backbone_at_epoch: 5
        backbone_initial_ratio_lr: 0.1 # doubles each epoch, up to the head's rate
        train_bn: false
    - class_path: lightning_hacks.TransferMonitor
