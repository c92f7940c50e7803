# bias.yaml after its advice: a bigger model.
#   lightning-hacks fit --config configs/bias-fixed.yaml
seed_everything: 0
model:
  class_path: lightning_hacks.demo.models.DigitClassifier
  init_args:
    width: 128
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
