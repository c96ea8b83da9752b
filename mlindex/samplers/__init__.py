"""The samplers. Only the modules of public classes import torch, so the command line never does."""
