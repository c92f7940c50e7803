# Variance: 200 training digits are learned by heart.
#   lightning-hacks fit --config configs/variance.yaml
seed_everything: 0
model:
  class_path: lightning_hacks.demo.models.DigitClassifier
  init_args:
    lr: 0.01
data:
  class_path: lightning_hacks.demo.data.MnistDigits
  init_args:
    train_size: 200
trainer:
  max_epochs: 20
  log_every_n_steps: 2
  callbacks:
    - class_path: lightning_hacks.GapAnalysis
      init_args:
        human_level: 0.01
        human_assumed: true
