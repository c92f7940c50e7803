# forgetting.yaml after its advice: replay old data beside the new.
#   lightning-hacks fit --config configs/forgetting-fixed.yaml
seed_everything: 0
model:
  class_path: lightning_hacks.demo.models.PretrainedClassifier
data:
  class_path: lightning_hacks.demo.data.TransferDigits
  init_args:
    replay: 2000
trainer:
  max_epochs: 15
  log_every_n_steps: 10
  callbacks:
    - class_path: lightning_hacks.TransferMonitor
