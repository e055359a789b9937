from typing import Any

import numpy as np
from numpy.typing import NDArray

def claim(marks: NDArray[Any], positions: NDArray[Any]) -> NDArray[np.bool_]: ...
