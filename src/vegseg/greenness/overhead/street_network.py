"""Shortest-path distances on a street network."""

from collections.abc import Callable

import numpy as np
import shapely
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import KDTree

from vegseg.errors import OptionError

_MAX_SEGMENT_M = 4
_SNAP_TOLERANCE_M = 2.5  # a dangling end is connected to every node within this distance


def compute_walking_distances(
    streets: np.ndarray, homes: np.ndarray, find_nearest_space: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the distance from each home to its nearest street node, and via the network to the nearest green space.

    Args:
        streets: Lines in metric coordinates. They are connected at every intersection.
        homes: Metric x and y, shaped (2, N).
        find_nearest_space: For points like ``homes``, returns the straight distance to a green space (inf if none is
            accessible from the point) and the area of that space.

    Returns:
        The distances, which are inf where no path to a green space exists, and the areas of the spaces reached.
    """
    if not (lines := streets[(shapely.get_dimensions(streets) == 1) & (shapely.length(streets) > 0)]).size:
        raise OptionError("streets= contains no lines. Pass a layer of street centre lines or paths.")
    noded_lines = shapely.segmentize(shapely.get_parts(shapely.union_all(lines, grid_size=0.01)), _MAX_SEGMENT_M)
    vertices, line_indices = shapely.get_coordinates(noded_lines, return_index=True)
    complex_nodes, node_indices = np.unique(vertices @ (1, 1j), return_inverse=True)
    nodes = np.column_stack([complex_nodes.real, complex_nodes.imag])
    is_edge = line_indices[1:] == line_indices[:-1]
    edges = np.column_stack([node_indices[:-1][is_edge], node_indices[1:][is_edge]])
    tree = KDTree(nodes)
    end_nodes = np.flatnonzero(np.bincount(edges.ravel()) == 1)
    snap_targets = tree.query_ball_point(nodes[end_nodes], _SNAP_TOLERANCE_M)
    snap_edges = [(node, target) for node, targets in zip(end_nodes, snap_targets, strict=True) for target in targets]
    edges = np.unique(np.sort(np.vstack([edges, np.array(snap_edges, int).reshape(-1, 2)]), axis=1), axis=0)

    # Multi-source Dijkstra: each node with access to a space is linked to a virtual source by its access distance.
    access_distances, areas = find_nearest_space(nodes.T)
    access_nodes = np.flatnonzero(np.isfinite(access_distances))
    distances = np.full(homes.shape[1], np.inf)
    space_areas = np.full(homes.shape[1], np.nan)
    valid_mask = np.isfinite(homes).all(axis=0)
    if len(access_nodes):
        sources = len(nodes) + np.arange(len(access_nodes))
        node_count = len(nodes) + len(access_nodes)
        edge_lengths = np.abs(complex_nodes[edges[:, 0]] - complex_nodes[edges[:, 1]])
        endpoints = np.r_[edges[:, 0], access_nodes], np.r_[edges[:, 1], sources]
        weights = np.r_[edge_lengths, access_distances[access_nodes] + 1e-9]
        graph = coo_array((weights, endpoints), shape=(node_count, node_count))
        path_lengths, _, nearest_sources = dijkstra(graph, False, sources, return_predecessors=True, min_only=True)
        street_distances, home_nodes = tree.query(homes.T[valid_mask])
        distances[valid_mask] = street_distances + path_lengths[home_nodes]
        source_indices = nearest_sources[home_nodes] - len(nodes)  # negative where no source is reachable
        space_areas[valid_mask] = np.where(source_indices >= 0, areas[access_nodes][source_indices.clip(0)], np.nan)
    return distances, space_areas
