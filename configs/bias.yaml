# Avoidable bias: three hidden units cannot fit the training digits.
#   lightning-hacks fit --config configs/bias.yaml
seed_everything: 0
model:
  class_path: lightning_hacks.demo.models.DigitClassifier
  init_args:
    width: 3
    lr: 0.01
data:
  class_path: lightning_hacks.demo.data.MnistDigits
trainer:
  max_epochs: 20
  log_every_n_steps: 10
  callbacks:
    - class_path: lightning_hacks.GapAnalysis
      init_args:
        human_level: 0.01
        human_assumed: true
