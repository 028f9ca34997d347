//! Finds the cycles in the import graphs of files and of sibling modules.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;

use crate::resolver::Import;

/// A module path.
type Node<'a> = &'a [String];
/// The first import on each edge, by the edge's start and end.
type Graph<'a> = BTreeMap<Node<'a>, BTreeMap<Node<'a>, &'a Import<'a>>>;

pub(crate) struct Cycle<'a> {
    /// What the nodes are.
    kind: &'static str,
    /// Each node, with its import from the next one.
    edges: Vec<(Node<'a>, &'a Import<'a>)>,
}

impl fmt::Display for Cycle<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> =
            self.edges.iter().chain(self.edges.first()).map(|(node, _)| node.join("::")).collect();
        writeln!(formatter, "import cycle between {}: {}", self.kind, names.join(" -> "))?;
        self.edges.iter().try_for_each(|(_, Import { importer, definer, path })| {
            let location = format!("{}:{}", importer.file.display(), path.line);
            writeln!(
                formatter,
                "  {location}: `{}` is in {}",
                path.segments.join("::"),
                definer.file.display()
            )
        })
    }
}

/// Returns the cycles between files, and then the other cycles between sibling modules.
pub(crate) fn find_cycles<'a>(imports: &'a [Import<'a>]) -> Vec<Cycle<'a>> {
    let mut file_graph = Graph::new();
    let mut sibling_graph = Graph::new();
    for import in imports {
        let start = import.importer.file_module_path.as_slice();
        let end = import.definer.file_module_path.as_slice();
        file_graph.entry(start).or_default().entry(end).or_insert(import);
        // If one path is a prefix of the other, the modules are in no pair of sibling subtrees.
        if let Some(depth) = start.iter().zip(end).position(|(left, right)| left != right) {
            sibling_graph.entry(&start[..=depth]).or_default().entry(&end[..=depth]).or_insert(import);
        }
    }

    let file_cycles = find_covering_cycles(&file_graph);
    let mut sibling_cycles = find_covering_cycles(&sibling_graph);
    sibling_cycles.retain(|nodes| !file_cycles.contains(nodes));
    let create_cycle = |kind, graph: &Graph<'a>, nodes: &[Node<'a>]| {
        let edges = iterate_edges(nodes).map(|(start, end)| (start, graph[start][end]));
        Cycle { kind, edges: edges.collect() }
    };
    let file_cycles = file_cycles.iter().map(|nodes| create_cycle("files", &file_graph, nodes));
    let sibling_cycles = sibling_cycles.iter().map(|nodes| create_cycle("modules", &sibling_graph, nodes));
    file_cycles.chain(sibling_cycles).collect()
}

/// Returns cycles, shortest first, that together contain every edge that lies on a cycle. The number of all cycles
/// can be exponential.
fn find_covering_cycles<'a>(graph: &Graph<'a>) -> Vec<Vec<Node<'a>>> {
    let edges = graph.iter().flat_map(|(start, ends)| ends.keys().map(move |end| (*start, *end)));
    let mut cycles: Vec<_> = edges.filter_map(|(start, end)| find_shortest_path(graph, end, start)).collect();
    for nodes in &mut cycles {
        let first_index = (0..nodes.len()).min_by_key(|index| nodes[*index]).unwrap_or(0);
        nodes.rotate_left(first_index);
    }
    cycles.sort_by_key(Vec::len);
    let mut covered_edges = BTreeSet::new();
    cycles.retain(|nodes| iterate_edges(nodes).filter(|edge| covered_edges.insert(*edge)).count() > 0);
    cycles
}

fn iterate_edges<'a>(cycle: &[Node<'a>]) -> impl Iterator<Item = (Node<'a>, Node<'a>)> {
    cycle.iter().copied().zip(cycle.iter().copied().cycle().skip(1))
}

/// Breadth-first search. The result includes `start` and `end`.
fn find_shortest_path<'a>(graph: &Graph<'a>, start: Node<'a>, end: Node<'a>) -> Option<Vec<Node<'a>>> {
    let mut visited = BTreeSet::from([start]);
    let mut queue = VecDeque::from([(start, vec![start])]);
    while let Some((node, path)) = queue.pop_front() {
        if node == end {
            return Some(path);
        }
        for &successor in graph.get(node).into_iter().flat_map(BTreeMap::keys) {
            if visited.insert(successor) {
                queue.push_back((successor, [&path[..], &[successor]].concat()));
            }
        }
    }
    None
}
