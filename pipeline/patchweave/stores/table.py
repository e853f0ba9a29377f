"""The stores, by the name that `--store` takes."""

from patchweave.errors import UsageError
from patchweave.stores.base import Store
from patchweave.stores.encoded import EncodedStore
from patchweave.stores.features import FeatureStore
from patchweave.stores.patches import PatchStore
from patchweave.stores.tokens import TokenStore

STORES: dict[str, type[Store]] = {store.name: store for store in (TokenStore, PatchStore, FeatureStore, EncodedStore)}


def store_named(name: str) -> type[Store]:
    if name not in STORES:
        raise UsageError(f"store cannot be {name!r}: choose from {', '.join(STORES)}")
    return STORES[name]
