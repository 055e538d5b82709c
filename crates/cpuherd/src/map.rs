//! Draws a machine in 80 columns: a section for each NUMA node, a block for each cache, a column
//! for each core and a cell for each of its threads.

use std::collections::{BTreeMap, BTreeSet};

use cpuherd_model::{CoreType, Cpu, CpuSet, L3Id, Machine, NodeId, Quantity, SocketId};

const WIDTH: usize = 80;
pub const INDENT: &str = "  ";
const GAP: &str = "    ";

/// What the cores of one block have in common.
type Kinship = (Option<SocketId>, Option<L3Id>, Option<CoreType>);
/// A core's online threads.
pub type Core<'a> = Vec<&'a Cpu>;

/// A NUMA node.
pub struct Section<'a> {
    pub node: Option<NodeId>,
    /// Its socket, unless it has several.
    pub socket: Option<SocketId>,
    pub blocks: Vec<CacheGroup<'a>>,
}

/// The cores of one kind that share a cache.
pub struct CacheGroup<'a> {
    pub title: String,
    pub cores: Vec<Core<'a>>,
}

pub fn sections(machine: &Machine) -> Vec<Section<'_>> {
    let mut nodes = BTreeMap::<Option<NodeId>, BTreeMap<Kinship, Vec<Core>>>::new();
    nodes.extend(machine.numa.iter().map(|node| (Some(node.id), BTreeMap::new())));
    for core in machine.cores() {
        let threads: Core = core.iter().filter_map(|id| machine.cpu(id)).collect();
        let Some(first) = threads.first() else { continue };
        let kinship = (first.socket, first.l3, first.core_type);
        nodes.entry(first.numa).or_default().entry(kinship).or_default().push(threads);
    }
    let sections = nodes.into_iter().map(|(node, blocks)| {
        let sockets: BTreeSet<_> = blocks.keys().map(|&(socket, ..)| socket).collect();
        let blocks = blocks.into_iter().map(|((socket, l3, core_type), cores)| CacheGroup {
            title: title((socket.filter(|_| sockets.len() > 1), l3, core_type)),
            cores,
        });
        let socket = sockets.first().copied().flatten().filter(|_| sockets.len() == 1);
        Section { node, socket, blocks: blocks.collect() }
    });
    sections.collect()
}

impl<'a> CacheGroup<'a> {
    /// Its cores, in equal parts of at most `most`.
    pub fn parts(&self, most: usize) -> impl Iterator<Item = &[Core<'a>]> {
        let count = self.cores.len();
        self.cores.chunks(count.div_ceil(count.div_ceil(most.max(1))))
    }
}

/// Each online CPU's cell holds its `label`, which should be a few characters.
pub fn draw(machine: &Machine, label: impl Fn(&Cpu) -> String) -> String {
    let labels: Vec<_> = machine.cpus.iter().filter(|cpu| cpu.online).map(&label).collect();
    let cell_width = widest(&labels);
    let cores_in_a_row = (WIDTH - INDENT.len() + 1) / (cell_width + 1);
    let mut lines = Vec::new();
    for Section { node, socket, blocks } in sections(machine) {
        lines.push(wrap(&heading(machine, node, socket)));
        let mut drawn = Vec::new();
        for block in &blocks {
            let parts = block.parts(cores_in_a_row);
            drawn.extend(
                parts.map(|cores| titled(&block.title, rows(cores, cell_width, " ", &label))),
            );
        }
        let bands = side_by_side(&drawn, WIDTH, GAP).into_iter().flatten();
        lines.extend(bands.filter(|line| !line.is_empty()));
        if !blocks.is_empty() {
            lines.push(String::new());
        }
    }
    lines.join("\n").trim_end().to_owned() + "\n"
}

/// Breaks a long line after a space or a comma, so that it also serves for a list of CPUs.
pub fn wrap(line: &str) -> String {
    let mut lines = vec![String::new()];
    for word in line.split_inclusive([' ', ',']) {
        match lines.last_mut() {
            Some(last) if last.len() + word.trim_end().len() <= WIDTH => last.push_str(word),
            _ => lines.push(format!("{GAP}{}", word.trim_start())),
        }
    }
    lines.iter().map(|line| line.trim_end()).collect::<Vec<_>>().join("\n")
}

fn heading(machine: &Machine, id: Option<NodeId>, socket: Option<SocketId>) -> String {
    let cpus: CpuSet = machine.cpus_where(|cpu| cpu.online && cpu.numa == id);
    let mut facts: Vec<_> = socket.iter().map(|socket| format!("socket {socket}")).collect();
    if let Some(node) = machine.numa.iter().find(|node| Some(node.id) == id) {
        facts.extend(node.memory_bytes.map(|bytes| match bytes.0 {
            0 => "no memory".into(),
            _ => format!("{bytes} of memory"),
        }));
        let pages = node.hugepages.iter().filter(|&(_, &count)| count > 0);
        facts.extend(
            pages.map(|(&size, count)| format!("{count} x {} pages", Quantity::from(size))),
        );
    }
    facts.push(if cpus.is_empty() { "no CPUs".into() } else { format!("CPUs {cpus}") });
    let name = id.map_or("No known node".into(), |id| format!("Node {id}"));
    format!("{name}: {}", facts.join(", "))
}

fn title((socket, l3, core_type): Kinship) -> String {
    let parts = [
        socket.map(|id| format!("socket {id}")),
        l3.map(|id| format!("L3 {id}")),
        core_type.map(|rank| format!("type {rank}")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// A line for each thread, with a cell of `width` for each core.
pub fn rows(
    cores: &[Core],
    width: usize,
    gap: &str,
    label: impl Fn(&Cpu) -> String,
) -> Vec<String> {
    let row = |thread: usize| {
        let cell = |core: &Core| {
            format!("{:>width$}", core.get(thread).map(|cpu| label(cpu)).unwrap_or_default())
        };
        cores.iter().map(cell).collect::<Vec<_>>().join(gap)
    };
    (0..cores.iter().map(Vec::len).max().unwrap_or(0)).map(row).collect()
}

/// `rows` under a rule that starts with `title`. With no title the first line is empty.
pub fn titled(title: &str, rows: Vec<String>) -> Vec<String> {
    let title = match title {
        "" => String::new(),
        title => format!("{:-<1$}", format!("{title} "), widest(&rows)).trim_end().into(),
    };
    std::iter::once(title).chain(rows).collect()
}

/// Sets as many blocks beside each other as fit in `width`, and gives the lines of each such band.
pub fn side_by_side(mut blocks: &[Vec<String>], width: usize, gap: &str) -> Vec<Vec<String>> {
    let mut bands = Vec::new();
    while !blocks.is_empty() {
        let ends = blocks.iter().scan(INDENT.len(), |start, block| {
            let end = *start + widest(block);
            *start = end + gap.len();
            Some(end)
        });
        let band;
        (band, blocks) = blocks.split_at(ends.take_while(|&end| end <= width).count().max(1));
        let line = |row| {
            let part = |block: &Vec<String>| {
                format!("{:1$}", block.get(row).map_or("", |line: &String| line), widest(block))
            };
            let parts: Vec<_> = band.iter().map(part).collect();
            format!("{INDENT}{}", parts.join(gap)).trim_end().to_owned()
        };
        bands.push((0..band.iter().map(Vec::len).max().unwrap_or(0)).map(line).collect());
    }
    bands
}

fn widest(texts: &[String]) -> usize {
    texts.iter().map(|text| text.chars().count()).max().unwrap_or(0)
}
