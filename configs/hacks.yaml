# Adds the suite to any LightningCLI config. Give it last; the `+` keeps the callbacks that you have.
#   lightning-hacks fit --config yours.yaml --config configs/hacks.yaml
trainer:
  callbacks+:
    - class_path: lightning_hacks.Hacks
      init_args:
        ignore: []
        fail_on: []
