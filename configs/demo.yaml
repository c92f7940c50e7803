# The demo: train on MNIST, judge on the UCI digits. Needs the `demo` extra.
#   lightning-hacks fit --config configs/demo.yaml
seed_everything: 0
model:
  class_path: lightning_hacks.demo.models.DigitClassifier
data:
  class_path: lightning_hacks.demo.data.Digits
trainer:
  max_epochs: 20
  log_every_n_steps: 10
  callbacks:
    - class_path: lightning_hacks.Hacks
    - class_path: lightning_hacks.GapAnalysis
      init_args:
        human_level: 0.01
        human_assumed: true # nobody has measured people on these digits
        budget: 0.3
    - class_path: lightning_hacks.EarlyStopping
      init_args:
        monitor: val_acc
        mode: max
