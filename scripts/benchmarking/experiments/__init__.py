"""The measurements behind the tables. These modules import torch, so a subcommand imports them only to run."""
