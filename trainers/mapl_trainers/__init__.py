"""Trainer plugins, which are reached by name through `mapl_flow.train`, and the parts for writing another."""

import lazy_loader

# Each name is imported on first use, as all of them need torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
