"""Rules on loss curves. `watch.Watch` feeds them a stream, for `LossMonitor` and `diagnose` alike."""
