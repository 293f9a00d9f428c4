"""Selection of the variants to compile. Models differ in every dimension, so there are too many for CI."""

from math import prod

# These constants change addresses and trip counts, but not the shape of a tile.
_EXTENTS = {
    *("BLOCK_STRIDE", "BLOCK_SIZE", "ROTARY_STRIDE", "WORDS", "HEADS", "KV_HEADS", "GROUP"),
    *("COLUMNS", "DEPTH", "NUM_EXPERTS", "PADDED_NUM_EXPERTS", "FAN_OUT", "PROJECTIONS"),
    *("OUTPUT_SIZE_0", "OUTPUT_SIZE_1", "OUTPUT_SIZE_2"),
    *("EARLY_VALUES", "LATE_VALUES"),
}
# These enable optional code, and only whether they are set matters.
_FLAGS = {"ACTIVATION", "ADD", "WINDOW", "CAP", "TOP_K"}


def select_variants(variants, has_matrix_product):
    """Return the largest of one kernel's `variants` that together cover all of its features."""
    features = [(variant, _list_features(variant, has_matrix_product)) for variant in variants]
    features.sort(key=lambda pair: _compute_extent(pair[0]), reverse=True)
    uncovered, selected = set().union(*(variant_features for _, variant_features in features)), []
    while uncovered:
        variant, variant_features = max(features, key=lambda pair: len(pair[1] & uncovered))
        selected.append(variant)
        uncovered -= variant_features
    return selected


def _list_features(variant, has_matrix_product):
    """Return each argument's type and each flag's state.

    The operands of a matrix product are staged in shared memory, so for such a kernel each combination of
    tile shape, launch options and element types is a feature too.
    """
    types, constants = variant.source.signature, variant.get_constants()
    features = {*types.items(), *((name, bool(constants[name])) for name in _FLAGS & constants.keys())}
    if has_matrix_product:
        tile = [item for item in constants.items() if item[0].isupper() and item[0] not in _EXTENTS | _FLAGS]
        input_type = next(iter(types.values()))
        element_types = frozenset(types.values()) - {"*i32"}  # indices are not operands
        features.add((variant.options, input_type, element_types, *tile))
    return features


def _compute_extent(variant):
    return prod(value for value in variant.get_constants().values() if type(value) is int and value > 0)
