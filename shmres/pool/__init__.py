"""Process pools that heal: one dispatcher, under the standard library's two interfaces.

caller --add--> backlog --send--> each worker's queue --> worker --reply--> dispatcher's thread
                   ^                      |                  |                       |
                   +---- taken back ------+------ died ------+               job.finish(...)
"""

from shmres.pool.executor import ProcessPoolExecutor
from shmres.pool.pool import Pool

__all__ = ["Pool", "ProcessPoolExecutor"]
