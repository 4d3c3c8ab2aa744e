import sys
from pathlib import Path

# For `bench`, which is not installed. It comes last, so that an installed cupool is still the one that is tested.
sys.path.append(str(Path(__file__).parents[2]))
