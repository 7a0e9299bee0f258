"""Input checks, sources of rows in memory, on disk or on a cluster, and their survey. Private."""

from gpuelm.data.column_types import Types
from gpuelm.data.dataset import Dataset, Schema, read_dataset
from gpuelm.data.inputs import Table, check_table, host_array, is_dask
from gpuelm.data.sample import Sample
from gpuelm.data.source import Rows, Source, stack
from gpuelm.data.stored import is_on_disk
from gpuelm.data.survey import Columns, Survey, check_finite
from gpuelm.data.tally import distinct_labels, union
from gpuelm.data.targets import NO_TARGETS, Coding
