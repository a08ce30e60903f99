"""Families that need a library which may be absent. The policy, dispatch, tuner and benchmark all read this list."""

from wgpui_kernels.optional.fla import FLA

OPTIONAL_FAMILIES = {family.name: family for family in (FLA,)}
