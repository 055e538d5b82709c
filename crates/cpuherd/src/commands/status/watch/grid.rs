//! The map itself: a column for each core, and a row for each of its threads.

use std::collections::BTreeMap;

use cpuherd_audit::{Rate, Share};
use cpuherd_model::{Cpu, CpuId, CpuSet};

use super::scene::Scene;
use crate::map::{self, Core, Section};
use crate::screen::{ScreenLine, Style};

/// Device interrupts are marked from this rate on.
pub const MANY_IRQS: Rate = Rate(1000.0);
const LONGEST_LIST: usize = 32;
const GAP: &str = "   ";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GridDetail {
    /// A cell such as `12:A9!` for each CPU.
    Numbered,
    /// For each cache, a character for each CPU's owner and, beside those, one for what it does.
    Dense,
}

/// What is drawn for one CPU.
#[derive(Clone, Copy)]
struct CpuMarks {
    owner: char,
    load: char,
    alarm: Option<char>,
}

pub fn draw(scene: &Scene, detail: GridDetail, width: usize) -> Vec<ScreenLine> {
    let marks = marks(scene);
    let last = scene.machine.cpus.last().map_or(0, |cpu| cpu.id.0);
    let cell_width = format!("{last}:A9!").len();
    let room = width.saturating_sub(map::INDENT.len());
    let most_cores = match detail {
        GridDetail::Numbered => (room + 1) / (cell_width + 1),
        GridDetail::Dense => room.saturating_sub(1) / 2,
    };
    let part = |title: &str, cores: &[Core]| match detail {
        GridDetail::Numbered => {
            let cell = |cpu: &Cpu| {
                let CpuMarks { owner, load, alarm } = marks[&cpu.id];
                format!("{}:{owner}{load}{}", cpu.id, alarm.unwrap_or(' '))
            };
            map::titled(title, map::rows(cores, cell_width, " ", cell))
        }
        GridDetail::Dense => dense(title, cores, &marks),
    };

    let mut lines = Vec::new();
    for section in map::sections(&scene.machine).iter().filter(|one| !one.blocks.is_empty()) {
        lines.push(ScreenLine { text: heading(scene, section), style: |_| Style::Bold });
        let blocks = section.blocks.iter();
        let parts =
            blocks.flat_map(|one| one.parts(most_cores).map(|cores| part(&one.title, cores)));
        for band in map::side_by_side(&parts.collect::<Vec<_>>(), width, GAP) {
            let mut band = band.into_iter();
            let title = band.next().filter(|title| !title.is_empty());
            lines.extend(title.map(|text| ScreenLine { text, style: |_| Style::Faint }));
            lines.extend(band.map(|text| ScreenLine { text, style }));
        }
    }
    lines
}

fn marks(scene: &Scene) -> BTreeMap<CpuId, CpuMarks> {
    let mut holders = BTreeMap::new();
    for (letter, container) in scene.holders() {
        holders.extend(container.cpus.iter().map(|cpu| (cpu, (letter, container.throttled))));
    }
    let marks = |cpu: CpuId| {
        let unheld = scene.pools.mark(cpu);
        let (owner, throttled) = holders.get(&cpu).copied().unwrap_or((unheld, Share::NONE));
        let activity = scene.activity.get(&cpu).copied().unwrap_or_default();
        let reached = |&(_, tenth): &(char, u8)| activity.busy().0 * 10.0 + 0.5 >= f64::from(tenth);
        let alarms = [('#', throttled > Share::NONE), ('!', activity.from_devices >= MANY_IRQS)];
        CpuMarks {
            owner,
            load: ('1'..='9')
                .rev()
                .zip((1..=9).rev())
                .find(reached)
                .map_or('_', |(digit, _)| digit),
            alarm: alarms.into_iter().find_map(|(mark, applies)| applies.then_some(mark)),
        }
    };
    scene.machine.cpus.iter().map(|cpu| (cpu.id, marks(cpu.id))).collect()
}

fn dense(title: &str, cores: &[Core], marks: &BTreeMap<CpuId, CpuMarks>) -> Vec<String> {
    let half =
        |mark: fn(CpuMarks) -> char| map::rows(cores, 1, "", |cpu| mark(marks[&cpu.id]).into());
    let halves = half(|of| of.owner).into_iter().zip(half(|of| of.alarm.unwrap_or(of.load)));
    let rows = halves.map(|(owners, doings)| format!("{owners} {doings}")).collect();
    // With no numbers in the cells, the title says which CPUs the first row has, if there is room.
    let first: CpuSet = cores.iter().filter_map(|core| Some(core.first()?.id)).collect();
    let longer = if title.is_empty() { first.to_string() } else { format!("{title}: {first}") };
    map::titled(if longer.len() <= 2 * cores.len() + 1 { &longer } else { title }, rows)
}

fn heading(scene: &Scene, section: &Section) -> String {
    let cpus = scene.machine.cpus_where(|cpu| cpu.online && cpu.numa == section.node);
    let place = [
        section.socket.map(|id| format!("socket {id}")),
        section.node.map(|id| format!("node {id}")),
        // Where the nodes take turns at the numbers, the list would fill the line.
        Some(format!("CPUs {cpus}")).filter(|list| list.len() <= LONGEST_LIST),
    ];
    let ([load, irqs], place) = (scene.totals(&cpus), place.into_iter().flatten());
    format!("{}: load {load}, IRQs {irqs}", place.collect::<Vec<_>>().join(", "))
}

fn style(c: char) -> Style {
    match c {
        '#' => Style::Alarm,
        '!' => Style::Warning,
        'A'..='Z' => Style::Hue(c.into()),
        '.' | '_' | '-' | ':' => Style::Faint,
        _ => Style::Plain,
    }
}
