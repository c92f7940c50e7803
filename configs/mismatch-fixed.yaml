# mismatch.yaml after its advice: some training data that is like dev.
#   lightning-hacks fit --config configs/mismatch-fixed.yaml
seed_everything: 0
model:
  class_path: lightning_hacks.demo.models.DigitClassifier
  init_args:
    lr: 0.01
data:
  class_path: lightning_hacks.demo.data.Digits
  init_args:
    uci_train: 400
trainer:
  max_epochs: 10
  log_every_n_steps: 10
  callbacks:
    - class_path: lightning_hacks.GapAnalysis
      init_args:
        human_level: 0.01
        human_assumed: true
