"""A row's options as a tree, so that tokens which several begin with are run once."""

from dataclasses import dataclass, field
from functools import lru_cache

from cachelib.prefix import common_prefix_length
from workers.messages import Options


@dataclass(eq=False)
class Branch:
    run: tuple[int, ...]  # from its parent's end to where options part, or one ends
    ends: list[int] = field(default_factory=list)  # the options that end with it
    children: list["Branch"] = field(default_factory=list)


@lru_cache(16)
def option_tree(options: Options) -> Branch:
    root = Branch(())
    unsplit = [(root, list(range(len(options))), 0)]
    while unsplit:
        branch, members, depth = unsplit.pop()
        by_token: dict[int, list[int]] = {}
        for member in members:
            if len(options[member]) == depth:
                branch.ends.append(member)
            else:
                by_token.setdefault(options[member][depth], []).append(member)
        for group in by_token.values():
            runs = [options[member] for member in group]
            end = common_prefix_length(min(runs), max(runs))
            branch.children.append(child := Branch(runs[0][depth:end]))
            unsplit.append((child, group, end))
    return root
