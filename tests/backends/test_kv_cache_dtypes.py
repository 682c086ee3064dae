import pytest

from engine_core.backends.select import create_backend
from engine_core.proto.config import make_config
from engine_core.proto.errors import ConfigError


def test_a_backend_refuses_a_type_that_it_lacks_and_names_its_own():
    config = make_config(model="unread", backend="reference", kv_cache_dtype="int8")
    with pytest.raises(ConfigError, match=r"'int8', which the reference .* from float16, float32"):
        create_backend(config)
