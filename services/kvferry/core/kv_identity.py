"""Descriptions of configuration objects that are hashed into the KV identity.

A changed description makes every block on the disk tier a miss, so it must not depend on class names.
"""

import re

# The fixed tag of each class whose name differs from it. The classes' field names are hashed too.
_TAGS_BY_CLASS_NAME = {
    "AttentionOptions": "Scoring",
    "DeepseekV3Architecture": "DeepseekV3",
    "FullAttentionSpec": "FullKV",
    "GatedDeltaShape": "DeltaShape",
    "GatedDeltaStateSpec": "DeltaState",
    "GemmaArchitecture": "Gemma",
    "GlmMoeDsaArchitecture": "GlmMoeDsa",
    "HiddenStateCacheSpec": "LatestState",
    "HybridArchitecture": "Hybrid",
    "IndexerCacheSpec": "IndexKeys",
    "LinearRopeConfig": "LinearRope",
    "Llama3RopeConfig": "Llama3Rope",
    "MlaCacheSpec": "Latents",
    "MlaConfig": "LatentConfig",
    "MoeRoutingConfig": "Routing",
    "Qwen3MoeArchitecture": "Qwen3Moe",
    "RopeConfig": "Rope",
    "SlidingWindowSpec": "ScoredKV",
    "YarnRopeConfig": "YarnRope",
}
_CLASS_NAME_PATTERN = re.compile(r"\w+(?=\()")


def describe_for_identity(value: object) -> str:
    """Return `repr(value)`, with each class name replaced by its fixed tag."""
    return _CLASS_NAME_PATTERN.sub(lambda match: _TAGS_BY_CLASS_NAME.get(match[0], match[0]), repr(value))
