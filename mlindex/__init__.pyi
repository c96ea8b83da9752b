from .builder.build import build_index as build_index
from .builder.source import Source as Source
from .builder.update import update_index as update_index
from .config.registry import SAMPLERS as SAMPLERS
from .errors import ArgumentError as ArgumentError
from .errors import ConflictError as ConflictError
from .errors import CorruptIndexError as CorruptIndexError
from .errors import FormatVersionError as FormatVersionError
from .errors import IndexExistsError as IndexExistsError
from .errors import ManifestError as ManifestError
from .errors import MissingExtraError as MissingExtraError
from .errors import MlindexError as MlindexError
from .errors import MlindexWarning as MlindexWarning
from .errors import NotFoundError as NotFoundError
from .errors import RowError as RowError
from .errors import StateError as StateError
from .errors import StorageError as StorageError
from .errors import UnknownSourceError as UnknownSourceError
from .index.index import Index as Index
from .loading.collation import EmptyBatchCollator as EmptyBatchCollator
from .loading.dataset import RecordDataset as RecordDataset
from .loading.loader import Loader as Loader
from .maintenance.export import export_index as export_index
from .maintenance.gc import gc_index as gc_index
from .maintenance.verify import verify_index as verify_index
from .samplers.arguments import dict_to_yaml as dict_to_yaml
from .samplers.base import BaseSampler as BaseSampler
from .samplers.mixture import MixtureOfSamplers as MixtureOfSamplers
from .samplers.poisson import (
    DistributedUniformWithReplacementSampler as DistributedUniformWithReplacementSampler,
)
from .samplers.poisson import UniformWithReplacementSampler as UniformWithReplacementSampler
from .samplers.positions import DistributedSampler as DistributedSampler
from .samplers.positions import EvalDistributedSampler as EvalDistributedSampler
from .samplers.positions import LoopSampler as LoopSampler
from .samplers.positions import MultiFoldDistributedSampler as MultiFoldDistributedSampler
from .samplers.positions import TorchDefault as TorchDefault
from .samplers.records.samplers import MultiLevelBatchSampler as MultiLevelBatchSampler
from .samplers.records.samplers import (
    MultiLevelBatchSamplerMultiSource as MultiLevelBatchSamplerMultiSource,
)
from .samplers.records.samplers import ResolutionBatchSampler as ResolutionBatchSampler
from .stream.options import ReadOptions as ReadOptions

__version__: str
from .maintenance.media import verify_media as verify_media
from .samplers.records.budget import Budget as Budget
