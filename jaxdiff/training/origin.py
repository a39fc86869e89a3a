"""What a run starts from: the config's network or a pretrained one, or a model that it extends."""

from collections.abc import Collection
from dataclasses import dataclass

from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.inference.loaded_model import LoadedModel
from jaxdiff.networks import NetworkSpec
from jaxdiff.networks.published import PublishedSpec
from jaxdiff.settings import DataSettings, Settings
from jaxdiff.storage import lengths, published
from jaxdiff.training import initialization
from jaxdiff.types import Params, Stock, Task, Vocabulary


@dataclass(frozen=True)
class Origin:
    """The start of a run that trains a model of its own. `drafter.DraftedModel` is the other."""

    settings: Settings

    def rows(self) -> DataSettings:
        """Returns where the rows are read."""
        return self.settings.data

    def tokenizer(self, rows: DataSettings) -> Tokenizer:
        """Returns the tokenizer, which may be learned from `rows`."""
        return initialization.new_tokenizer(self.settings, rows)

    def planned_vocabulary(self) -> Vocabulary:
        """Returns the largest vocabulary that it may have, without reading the data."""
        return initialization.planned_vocabulary(self.settings)

    def network_spec(self, vocabulary: Vocabulary) -> NetworkSpec:
        """Returns the network to train."""
        return initialization.new_network_spec(self.settings, vocabulary)

    def params(self, spec: NetworkSpec) -> Params:
        """Returns the weights at step 0."""
        return initialization.new_params(spec, self.settings.model.pretrained, self.settings.seed)

    def base_task(self) -> Task | None:
        """Returns the task of the model whose way of writing it keeps, if there is one."""
        return None

    def stock(self, spec: NetworkSpec, tokenizer: Tokenizer) -> Stock | None:
        """Returns how another's model writes, if the run is to go on writing so."""
        if isinstance(spec, PublishedSpec):
            positions = lengths.positions_of(spec, self.settings.data)
            return published.stock_of(spec, tokenizer, positions)
        base = self.base_task()
        return base.stock if base else None

    def as_scored(self, model: LoadedModel) -> LoadedModel:
        """Returns the trained model as it writes for the run's closing scores."""
        return model

    def refuse_overruled_keys(self, keys: Collection[str], saved: Settings | None) -> None:
        """Refuses those of the `keys` that the user set which it decides otherwise."""
        initialization.refuse_overruled_keys(self.settings, keys, saved)
