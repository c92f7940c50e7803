# Fine-tuning that keeps a moving average of the weights. Needs Lightning 2.6.
#   lightning-hacks fit --config configs/weight-averaging.yaml
seed_everything: 0
model:
  class_path: lightning_hacks.demo.models.PretrainedClassifier
data:
  class_path: lightning_hacks.demo.data.TransferDigits
trainer:
  max_epochs: 15
  log_every_n_steps: 10
  callbacks:
    - class_path: lightning.pytorch.callbacks.EMAWeightAveraging
      init_args:
        decay: 0.995
    - class_path: lightning_hacks.TransferMonitor
