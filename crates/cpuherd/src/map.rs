//! Draws a machine in 80 columns: a section for each NUMA node, a block for each cache, a column
//! for each core and a cell for each of its threads.

use std::collections::{BTreeMap, BTreeSet};

use cpuherd_model::{CoreType, Cpu, CpuSet, L3Id, Machine, NodeId, Quantity, SocketId};

const WIDTH: usize = 80;
const INDENT: &str = "  ";
const GAP: &str = "    ";

/// What the cores of one block have in common.
type Kinship = (Option<SocketId>, Option<L3Id>, Option<CoreType>);
/// The cells of a core's threads.
type Core = Vec<String>;

/// Each online CPU's cell holds its `label`, which should be a few characters.
pub fn draw(machine: &Machine, label: impl Fn(&Cpu) -> String) -> String {
    let mut sections = BTreeMap::<Option<NodeId>, BTreeMap<Kinship, Vec<Core>>>::new();
    sections.extend(machine.numa.iter().map(|node| (Some(node.id), BTreeMap::new())));
    let mut cell_width = 0;
    for core in machine.cores() {
        let threads: Vec<&Cpu> = core.iter().filter_map(|id| machine.cpu(id)).collect();
        let Some(first) = threads.first() else { continue };
        let cells: Core = threads.iter().map(|cpu| label(cpu)).collect();
        cell_width = cell_width.max(widest(&cells));
        let kinship = (first.socket, first.l3, first.core_type);
        sections.entry(first.numa).or_default().entry(kinship).or_default().push(cells);
    }

    let cores_in_a_row = ((WIDTH - INDENT.len() + 1) / (cell_width + 1)).max(1);
    let mut lines = Vec::new();
    for (&node, blocks) in &sections {
        let sockets: BTreeSet<_> = blocks.keys().map(|&(socket, ..)| socket).collect();
        let only_socket = sockets.first().copied().flatten().filter(|_| sockets.len() == 1);
        lines.push(wrap(&heading(machine, node, only_socket)));
        let mut drawn = Vec::new();
        for (&(socket, l3, core_type), cores) in blocks {
            let title = title((socket.filter(|_| sockets.len() > 1), l3, core_type));
            let per_row = cores.len().div_ceil(cores.len().div_ceil(cores_in_a_row));
            drawn.extend(cores.chunks(per_row).map(|cores| block(&title, cores, cell_width)));
        }
        lines.extend(side_by_side(&drawn));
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

/// A title, then a line for each thread.
fn block(title: &str, cores: &[Core], cell_width: usize) -> Vec<String> {
    let row = |thread: usize| {
        let cell =
            |core: &Core| format!("{:>cell_width$}", core.get(thread).map_or("", |cell| cell));
        cores.iter().map(cell).collect::<Vec<_>>().join(" ")
    };
    let threads = cores.iter().map(Vec::len).max().unwrap_or(0);
    let title = match title {
        "" => String::new(),
        title => format!("{:-<1$}", format!("{title} "), row(0).chars().count()).trim_end().into(),
    };
    std::iter::once(title).chain((0..threads).map(row)).collect()
}

/// Sets as many blocks beside each other as fit.
fn side_by_side(mut blocks: &[Vec<String>]) -> Vec<String> {
    let mut lines = Vec::new();
    while !blocks.is_empty() {
        let ends = blocks.iter().scan(INDENT.len(), |start, block| {
            let end = *start + widest(block);
            *start = end + GAP.len();
            Some(end)
        });
        let band;
        (band, blocks) = blocks.split_at(ends.take_while(|&end| end <= WIDTH).count().max(1));
        for row in 0..band.iter().map(Vec::len).max().unwrap_or(0) {
            let part = |block: &Vec<String>| {
                format!("{:1$}", block.get(row).map_or("", |line| line), widest(block))
            };
            let line = band.iter().map(part).collect::<Vec<_>>().join(GAP);
            if !line.trim().is_empty() {
                lines.push(format!("{INDENT}{}", line.trim_end()));
            }
        }
    }
    lines
}

fn widest(texts: &[String]) -> usize {
    texts.iter().map(|text| text.chars().count()).max().unwrap_or(0)
}
