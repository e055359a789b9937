"""shmres for PyTorch. Only this package imports torch."""

from torch.utils.data import get_worker_info

from shmres.torch.data_loader import DataLoader
from shmres.torch.modules import load_module, publish_module

__all__ = ["DataLoader", "get_worker_info", "load_module", "publish_module"]
