# Forgetting: a model that knows MNIST is fine-tuned on the UCI digits alone.
#   lightning-hacks fit --config configs/forgetting.yaml
seed_everything: 0
model:
  class_path: lightning_hacks.demo.models.PretrainedClassifier
data:
  class_path: lightning_hacks.demo.data.TransferDigits
trainer:
  max_epochs: 15
  log_every_n_steps: 10
  callbacks:
    - class_path: lightning_hacks.TransferMonitor
