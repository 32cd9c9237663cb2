"""A pedigree's likelihood as an arithmetic circuit of sums and products, built once and evaluated per probe.

With λ the ratio of a person's density as a carrier to that as a non-carrier, a family's likelihood is that of no
carriers times (1 + r ΣT) / (1 + r F). The sum is over its F founders, r is the odds that one is heterozygous, and
T is the mean, over the ways that founder's allele can descend, of the product of the carriers' λ.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from epiduck.common.arrays import Floats, Ints
from epiduck.common.messages import EpiduckError
from epiduck.common.parallel import check_cancelled
from epiduck.genomics.pedigrees import (
    Parents,
    PedigreeFamily,
    index_children,
    select_with_ancestors,
    trim_pedigree,
)

# The maximum number of genotype combinations summed over for one family's inbreeding loops.
MAX_COMBINATIONS = 500_000
END = 2**32 - 1


class CircuitTerm(NamedTuple):
    """2 to the power `scale`, times the product of some nodes."""

    scale: float = 0.0
    nodes: tuple[int, ...] = ()


def multiply_terms(terms: Iterable[CircuitTerm], factor: float = 1.0) -> CircuitTerm:
    scales, nodes = zip(CircuitTerm(math.log2(factor)), *terms, strict=True)
    return CircuitTerm(sum(scales), tuple(sorted(itertools.chain(*nodes))))


class Circuit(NamedTuple):
    """The first nodes are the people's λ. Each later node is the sum of two terms, and the last term is the result.

    `factors` lists each term's nodes in turn. `uses` lists, from the last node to the first, the terms that each is
    in, for backpropagation of its derivative. Each list is terminated by END.
    """

    scales: Floats
    factors: Ints
    uses: Ints


class _CircuitBuilder:
    def __init__(self, inputs: int) -> None:
        self.inputs = inputs
        self.sums: dict[tuple[CircuitTerm, CircuitTerm], int] = {}

    def add_terms(self, terms: Iterable[CircuitTerm]) -> CircuitTerm:
        scale_by_nodes: dict[tuple[int, ...], float] = {}
        for scale, nodes in terms:
            scale_by_nodes[nodes] = (
                float(np.logaddexp2(scale_by_nodes[nodes], scale)) if nodes in scale_by_nodes else scale
            )
        queue = [CircuitTerm(scale, nodes) for nodes, scale in sorted(scale_by_nodes.items(), reverse=True)]
        for index in range(len(queue) - 1):
            node = self.sums.setdefault((queue[2 * index], queue[2 * index + 1]), self.inputs + len(self.sums))
            queue.append(CircuitTerm(0.0, (node,)))
        return queue[-1]

    def build_circuit(self, result: CircuitTerm) -> Circuit:
        # Sums of equal depth are independent, so the processor can pipeline them.
        depth = [0] * self.inputs
        for first, second in self.sums:
            depth.append(1 + max(depth[node] for node in first.nodes + second.nodes))
        node_indices = np.argsort(np.argsort(depth, kind="stable"))
        terms = [*itertools.chain(*sorted(self.sums, key=lambda pair: depth[self.sums[pair]])), result]
        factors, uses = [], [[END] for _ in depth]
        for index, term in enumerate(terms):
            for node in term.nodes:
                factors.append(node_indices[node])
                uses[node_indices[node]].append(index)
            factors.append(END)
        return Circuit(
            np.array([term.scale for term in terms]), np.array(factors), np.array([*itertools.chain(*uses)][::-1])
        )


# A function of some genomes' allele counts. Combinations that cannot occur are absent.
type _Factor = tuple[tuple[int, ...], dict[tuple[int, ...], CircuitTerm]]


class _DescentTermBuilder:
    """Builds the term T (see the module docstring) for each genome of one family."""

    def __init__(
        self, builder: _CircuitBuilder, name: str, parents: Parents, genome_terms: Mapping[int, CircuitTerm]
    ) -> None:
        self.builder, self.name, self.genome_terms = builder, name, genome_terms
        self.parents = select_with_ancestors(parents, genome_terms)
        self.children = index_children(self.parents)
        self.term_cache: dict[int, CircuitTerm] = {}
        self.combinations = 0
        # Each genome and its descendants, as a bit mask.
        self.descendant_masks: dict[int, int] = {}
        for genome in reversed(list(self.parents)):
            self.descendant_masks[genome] = 1 << genome
            for child in self.children[genome]:
                self.descendant_masks[genome] |= self.descendant_masks[child]

    def build_term(self, source: int) -> CircuitTerm:
        if source not in self.parents:
            return CircuitTerm()
        if source not in self.term_cache:
            children = self.children[source]
            is_disjoint = (
                sum(self.descendant_masks[child].bit_count() for child in children)
                < self.descendant_masks[source].bit_count()
            )
            self.term_cache[source] = (
                self._build_carrier_term(source, 1, children) if is_disjoint else self._sum_over_loops(source)
            )
        return self.term_cache[source]

    def _build_carrier_term(self, genome: int, copies: int, children: Iterable[int]) -> CircuitTerm:
        """Return a genome's λ times the terms of `children`, whose descendants are disjoint."""
        if copies == 0:
            return CircuitTerm()
        lines = [self.build_term(child) for child in children]
        if copies == 1:
            lines = [multiply_terms([self.builder.add_terms([line, CircuitTerm()])], 0.5) for line in lines]
        return multiply_terms([self.genome_terms.get(genome, CircuitTerm()), *lines])

    def _sum_over_loops(self, source: int) -> CircuitTerm:
        """Sum over the genotypes of the people on inbreeding loops. Homozygotes are carriers."""
        reached = {
            g: tuple(p for p in pair if self.descendant_masks[source] >> p & 1) for g, pair in self.parents.items()
        }
        looped = select_with_ancestors(reached, [genome for genome, pair in reached.items() if len(pair) == 2])
        counts = {genome: [1] if genome == source else range(len(pair) + 1) for genome, pair in looped.items()}
        factors: list[_Factor] = []
        for genome, pair in looped.items():
            others = [child for child in self.children[genome] if child not in looped]
            factors.append(((genome,), {(n,): self._build_carrier_term(genome, n, others) for n in counts[genome]}))
            if pair:
                transmission_terms: dict[tuple[int, ...], CircuitTerm] = {}
                for parent_copies in itertools.product(*(counts[parent] for parent in pair)):
                    first, second = ([1 - copies / 2, copies / 2] for copies in (*parent_copies, 0)[:2])
                    probabilities = np.convolve(first, second)
                    transmission_terms |= {
                        (*parent_copies, n): CircuitTerm(math.log2(probability))
                        for n, probability in enumerate(probabilities)
                        if probability
                    }
                factors.append(((*pair, genome), transmission_terms))
        for genome, scope in self._choose_elimination_order(factors, counts):
            check_cancelled()
            adjacent_factors = [factor for factor in factors if genome in factor[0]]
            factors = [factor for factor in factors if genome not in factor[0]]
            summed: dict[tuple[int, ...], list[CircuitTerm]] = defaultdict(list)
            for state in itertools.product(*(counts[g] for g in (*scope, genome))):
                copies_by_genome = dict(zip((*scope, genome), state, strict=True))
                parts = [
                    table.get(tuple(copies_by_genome[g] for g in factor_scope))
                    for factor_scope, table in adjacent_factors
                ]
                if all(parts):
                    summed[state[:-1]].append(multiply_terms(filter(None, parts)))
            factors.append((scope, {state: self.builder.add_terms(terms) for state, terms in summed.items()}))
        return multiply_terms(table[()] for _, table in factors)

    def _choose_elimination_order(
        self, factors: list[_Factor], counts: Mapping[int, Sequence[int]]
    ) -> list[tuple[int, tuple[int, ...]]]:
        """Return each genome with its neighbours at elimination, greedily by lowest cost."""
        neighbours: dict[int, set[int]] = defaultdict(set)
        for scope, _ in factors:
            for genome in scope:
                neighbours[genome].update(scope)

        def compute_cost(genome: int) -> int:
            return math.prod(len(counts[other]) for other in neighbours[genome])

        order, queue = [], sorted((compute_cost(genome), genome) for genome in neighbours)
        while queue:
            size, genome = heapq.heappop(queue)
            if genome not in neighbours or size != compute_cost(genome):
                continue
            self.combinations += size
            if self.combinations > MAX_COMBINATIONS:
                raise EpiduckError(
                    f"Family {self.name} has too many interlocking inbreeding loops: an exact likelihood needs over "
                    f"{MAX_COMBINATIONS:,} genotype combinations. Drop its oldest generations, or split it."
                )
            others = neighbours.pop(genome) - {genome}
            order.append((genome, tuple(sorted(others))))
            for other in others:
                neighbours[other] = (neighbours[other] | others) - {genome}
                heapq.heappush(queue, (compute_cost(other), other))
        return order


def _build_founder_terms(
    builder: _CircuitBuilder, family: PedigreeFamily, node: Mapping[int, int], parents: Parents
) -> list[CircuitTerm]:
    genome_terms: dict[int, CircuitTerm] = {}
    for person, genome in family.genome.items():
        if person in node and genome in parents:
            genome_terms[genome] = multiply_terms(
                [genome_terms.get(genome, CircuitTerm()), CircuitTerm(0.0, (node[person],))]
            )
    descent = _DescentTermBuilder(builder, family.name, parents, genome_terms)
    return [descent.build_term(genome) for genome, pair in parents.items() if not pair]


def build_mendelian_circuit(
    families: Sequence[PedigreeFamily], people: Sequence[int], frequency: float, trim_to: Sequence[int] | None = None
) -> Circuit:
    """Build the likelihood ratio of `families`, with `people` as inputs. `trim_to` lists typed people to trim to."""
    builder, node = _CircuitBuilder(len(people)), {person: index for index, person in enumerate(people)}
    odds, typed, ratios = 2 * frequency / (1 - frequency), set(trim_to or ()), []
    for family in families:
        parents = family.parents
        if trim_to is not None:
            parents = trim_pedigree(parents, {genome for person, genome in family.genome.items() if person in typed})
        founders = [multiply_terms([term], odds) for term in _build_founder_terms(builder, family, node, parents)]
        ratios.append(multiply_terms([builder.add_terms([*founders, CircuitTerm()])], 1 / (1 + odds * len(founders))))
    return builder.build_circuit(multiply_terms(ratios))


def build_founder_sum_circuit(families: Sequence[PedigreeFamily], people: Sequence[int]) -> Circuit:
    """Build the circuit for ΣT over every founder of every family."""
    builder, node = _CircuitBuilder(len(people)), {person: index for index, person in enumerate(people)}
    terms = [term for family in families for term in _build_founder_terms(builder, family, node, family.parents)]
    return builder.build_circuit(builder.add_terms(terms))
