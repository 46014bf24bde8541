"""What `sft` and `kto` share, which run on TRL's loop."""
