//! A screenful: the map, the holders and a key, and the part of them that is in view.

use cpuherd_audit::Share;
use cpuherd_model::CpuSet;

use super::grid::{self, GridDetail, MANY_IRQS};
use super::scene::{ContainerRow, Scene};
use crate::output;
use crate::screen::{ScreenLine, ScreenSize, Style};

/// The key and the line of commands, which stay at the bottom.
const FOOTER_ROWS: usize = 2;
/// A longer list of CPUs is cut, to leave room for the name.
const LONGEST_LIST: usize = 22;

pub struct Frame {
    detail: GridDetail,
    body: Vec<ScreenLine>,
}

/// What the user has chosen to see.
#[derive(Clone, Copy, Debug, Default)]
pub struct Viewpoint {
    /// `None` for as much as fits.
    pub detail: Option<GridDetail>,
    first_row: usize,
}

impl Frame {
    pub fn new(scene: &Scene, size: ScreenSize, detail: Option<GridDetail>) -> Self {
        let table = table(scene);
        let at = |detail| {
            let trouble = scene.trouble.iter().map(|cause| ScreenLine {
                text: format!("cpuherd's workloads cannot be shown: {cause}"),
                style: |_| Style::Warning,
            });
            let map = grid::draw(scene, detail, size.columns);
            let foreign = Some(&scene.pools.foreign).filter(|cpus| !cpus.is_empty()).map(|cpus| {
                ScreenLine { text: format!("p pinned by others: {cpus}"), style: |_| Style::Plain }
            });
            let gap = ScreenLine { text: String::new(), style: |_| Style::Plain };
            Self {
                detail,
                body: trouble.chain(map).chain(foreign).chain([gap]).chain(table.clone()).collect(),
            }
        };
        match detail {
            Some(detail) => at(detail),
            None => Some(at(GridDetail::Numbered))
                .filter(|frame| frame.body.len() <= room(size))
                .unwrap_or_else(|| at(GridDetail::Dense)),
        }
    }

    pub fn in_full(&self) -> String {
        self.body.iter().flat_map(|line| [&line.text, "\n"]).chain([&*key(), "\n"]).collect()
    }

    pub fn on_screen(&self, viewpoint: &mut Viewpoint, size: ScreenSize) -> Vec<ScreenLine> {
        let (room, all) = (room(size), self.body.len());
        viewpoint.first_row = viewpoint.first_row.min(all.saturating_sub(room));
        let first = viewpoint.first_row;
        let shape = match self.detail {
            GridDetail::Numbered => "CPU:owner and load",
            GridDetail::Dense => "owners, then loads",
        };
        let rows = format!("  j k scroll ({}-{} of {all})", first + 1, all.min(first + room));
        let commands =
            format!("{shape}  |  q quit  n numbers{}", if all > room { &rows } else { "" });
        let mut lines: Vec<_> = self.body.iter().skip(first).take(room).cloned().collect();
        lines.resize(room, ScreenLine { text: String::new(), style: |_| Style::Plain });
        lines.extend([key(), commands].map(|text| ScreenLine { text, style: |_| Style::Faint }));
        lines
    }
}

fn room(size: ScreenSize) -> usize {
    size.rows.saturating_sub(FOOTER_ROWS).max(1)
}

fn key() -> String {
    format!("A held  i idled  . shared  r reserved  _1-9 load  ! IRQs {MANY_IRQS}+  # throttled")
}

impl Viewpoint {
    pub fn follow(&mut self, mut keys: &[u8], frame: &Frame, size: ScreenSize) {
        while !keys.is_empty() {
            // A key is one byte, or an escape sequence that ends with a letter or a tilde.
            let last = keys.iter().skip(2).position(|byte| (b'@'..=b'~').contains(byte));
            let key;
            (key, keys) = keys.split_at(last.filter(|_| keys[0] == 0x1b).map_or(1, |at| at + 3));
            let row = &mut self.first_row;
            match key {
                b"j" | b"\n" | b"\x1b[B" | b"\x1bOB" => *row = row.saturating_add(1),
                b"k" | b"\x1b[A" | b"\x1bOA" => *row = row.saturating_sub(1),
                b" " | b"\x1b[6~" => *row = row.saturating_add(room(size)),
                b"b" | b"\x1b[5~" => *row = row.saturating_sub(room(size)),
                b"g" | b"\x1b[H" | b"\x1b[1~" => *row = 0,
                b"G" | b"\x1b[F" | b"\x1b[4~" => *row = frame.body.len(),
                b"n" if frame.detail == GridDetail::Dense => {
                    self.detail = Some(GridDetail::Numbered);
                }
                b"n" => self.detail = Some(GridDetail::Dense),
                _ => {}
            }
        }
    }
}

fn table(scene: &Scene) -> Vec<ScreenLine> {
    let row = |letter: char, name: &str, cpus: &CpuSet, throttled: Share| {
        let [load, irqs] =
            if cpus.is_empty() { ["-", "-"].map(String::from) } else { scene.totals(cpus) };
        let throttled =
            if throttled > Share::NONE { throttled.to_string() } else { "-".to_owned() };
        [letter.into(), listed(cpus), load, irqs, throttled, name.to_owned()]
    };
    let of =
        |(letter, one): (char, &ContainerRow)| row(letter, &one.name, &one.cpus, one.throttled);
    let sharers = scene.containers.iter().filter(|one| one.cpus.is_empty()).map(|one| ('.', one));
    let pool =
        scene.pools.shared.iter().map(|cpus| row('.', "(the shared pool)", cpus, Share::NONE));
    let unknown = Some(&scene.pools.unknown).filter(|cpus| !cpus.is_empty());
    let rows = (scene.holders().map(of))
        .chain(pool)
        .chain(unknown.map(|cpus| row('?', "(owner not known)", cpus, Share::NONE)))
        .chain(sharers.map(of));
    let table = output::table(["", "CPUS", "LOAD", "IRQS", "THROTTLED", "WORKLOAD"], rows);
    let mut lines = table.lines().map(str::to_owned);
    let header = lines.next().map(|text| ScreenLine { text, style: |_| Style::Bold });
    header
        .into_iter()
        .chain(lines.map(|text| ScreenLine { text, style: |_| Style::Plain }))
        .collect()
}

fn listed(cpus: &CpuSet) -> String {
    match cpus.to_string() {
        list if list.is_empty() => "shared".to_owned(),
        list if list.len() <= LONGEST_LIST => list,
        list => {
            let (kept, _) = list[..LONGEST_LIST - 3].rsplit_once(',').unwrap_or_default();
            format!("{kept},...")
        }
    }
}

#[cfg(test)]
mod tests {
    use cpuherd_audit::{Activity, Rate};
    use cpuherd_model::{CoreId, Cpu, CpuId, L3Id, Machine, NodeId, SocketId};

    use super::*;
    use crate::commands::status::owners::Pools;

    /// Two sockets with two threads a core. `db` has the second core, whose first CPU is busy.
    fn scene(cores: u32, cores_per_cache: u32) -> Scene {
        let cpu = |id| Cpu {
            id: CpuId(id),
            core: Some(CoreId(id % cores)),
            socket: Some(SocketId(id % cores * 2 / cores)),
            numa: Some(NodeId(id % cores * 2 / cores)),
            l3: Some(L3Id(id % cores / cores_per_cache)),
            online: true,
            core_type: None,
            isolated: false,
        };
        let machine = Machine { cpus: (0..2 * cores).map(cpu).collect(), ..Machine::default() };
        let cpus: CpuSet = [CpuId(1), CpuId(1 + cores)].into_iter().collect();
        let busy = Activity { threads: Share(0.96), ..Activity::default() };
        let stormy =
            Activity { interrupts: Share(0.3), from_devices: Rate(2e4), ..Activity::default() };
        Scene {
            pools: Pools {
                shared: Some(&machine.usable_cpus() - &cpus),
                reserved: "0".parse().ok(),
                ..Pools::default()
            },
            containers: vec![ContainerRow { name: "db".to_owned(), cpus, throttled: Share::NONE }],
            activity: [(CpuId(1), busy), (CpuId(2), stormy)].into(),
            trouble: None,
            machine,
        }
    }

    fn shown(scene: &Scene, keys: &[u8]) -> Vec<String> {
        let (frame, mut viewpoint) =
            (Frame::new(scene, ScreenSize::USUAL, None), Viewpoint::default());
        viewpoint.follow(keys, &frame, ScreenSize::USUAL);
        let frame = Frame::new(scene, ScreenSize::USUAL, viewpoint.detail);
        frame
            .on_screen(&mut viewpoint, ScreenSize::USUAL)
            .into_iter()
            .map(|line| line.text)
            .collect()
    }

    #[test]
    fn a_small_machine_has_numbers_and_each_mark_is_a_character() {
        let mut scene = scene(4, 2);
        scene.containers[0].throttled = Share(0.25);
        assert_eq!(
            shown(&scene, b"")[..12].join("\n"),
            "socket 0, node 0, CPUs 0-1,4-5: load 24%, IRQs 0/s
  L3 0 ------
  0:r_  1:A9#
  4:._  5:A_#
socket 1, node 1, CPUs 2-3,6-7: load 7.5%, IRQs 20k/s
  L3 1 ------
  2:.3! 3:._
  6:._  7:._

   CPUS       LOAD  IRQS   THROTTLED  WORKLOAD
A  1,5        48%   0/s    25%        db
.  0,2-4,6-7  5.0%  20k/s  -          (the shared pool)"
        );
    }

    #[test]
    fn all_of_384_cpus_fit_the_usual_terminal_whatever_their_caches() {
        for cores_per_cache in [8, 16, 96] {
            let lines = shown(&scene(192, cores_per_cache), b"");
            let rows = lines.iter().filter(|line| line.starts_with("  ") && line.contains("__"));
            let owners = rows.flat_map(|row| row.chars()).filter(|c| "Ar.".contains(*c));
            assert_eq!(owners.count(), 384, "{}", lines.join("\n"));
            assert!(lines.len() == 24 && lines.iter().all(|line| line.len() <= 80));
        }
        assert!(shown(&scene(192, 8), b"")[2].starts_with("  rA...... _9!_____   ........"));
    }

    #[test]
    fn scrolling_stops_at_both_ends() {
        let scene = scene(192, 8);
        assert_eq!(shown(&scene, b"j\x1b[B\x1b[Akk"), shown(&scene, b""));
        assert!(shown(&scene, b"n")[2].starts_with("    0:r_    1:A9    2:.3!"));
        assert!(shown(&scene, b"n\x1b[6~       ")[21].ends_with("(the shared pool)"));
    }
}
