"""The samplers. Their steps import no torch, so the command line can use them."""
