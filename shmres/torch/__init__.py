"""shmres for PyTorch. Importing it changes nothing in torch; `install()` does."""

from torch.utils.data import get_worker_info

from shmres.torch.checkpointer import Checkpointer
from shmres.torch.data_loader import DataLoader
from shmres.torch.installing import install, uninstall
from shmres.torch.modules import load_module, publish_module

__all__ = [
    "Checkpointer",
    "DataLoader",
    "get_worker_info",
    "install",
    "load_module",
    "publish_module",
    "uninstall",
]
