//! `status --watch`: the map, kept up to date with load, interrupts and throttling.

mod frame;
mod grid;
mod scene;

use std::time::{Duration, Instant};

use anyhow::ensure;

use self::frame::{Frame, Viewpoint};
use self::scene::{Camera, Scene};
use super::arguments::Arguments;
use crate::options::{Common, Format, Status};
use crate::output;
use crate::screen::{Screen, ScreenEvent, ScreenSize};
use cpuherd_host::signals;

/// Load is a difference, so the first map needs a short wait.
const FIRST_LOOK: Duration = Duration::from_millis(250);

pub fn execute(arguments: &Arguments, common: &Common) -> anyhow::Result<Status> {
    ensure!(common.output == Format::Text, "--watch draws a map; leave it out for -o json");
    ensure!(common.topology.is_none(), "--watch needs a running node, so it takes no --topology");
    let mut camera = Camera::new(common)?;
    if arguments.count.is_some() || !Screen::is_possible() {
        print(&mut camera, arguments)?;
        return Ok(Status::YES);
    }
    std::thread::sleep(FIRST_LOOK.min(arguments.interval));
    let mut viewpoint = Viewpoint::default();
    // Only a signal that stops the process comes back from being suffered.
    while let Some(signal) = show(&mut camera, &mut viewpoint, arguments.interval)? {
        signals::suffer(signal);
        signals::release();
    }
    Ok(Status::YES)
}

fn print(camera: &mut Camera, arguments: &Arguments) -> anyhow::Result<()> {
    for _ in 0..arguments.count.map_or(usize::MAX, usize::from) {
        std::thread::sleep(arguments.interval);
        let scene = camera.next()?;
        let frame = Frame::new(&scene, ScreenSize::of_terminal(), None);
        if !output::instalment(&frame.in_full())? {
            break;
        }
    }
    Ok(())
}

/// Holds the screen until the user leaves, or until the signal that it returns.
fn show(
    camera: &mut Camera,
    viewpoint: &mut Viewpoint,
    interval: Duration,
) -> anyhow::Result<Option<i32>> {
    let screen = Screen::enter()?;
    let (mut scene, mut due): (Scene, _) = (camera.next()?, Instant::now() + interval);
    loop {
        let size = ScreenSize::of_terminal();
        let frame = Frame::new(&scene, size, viewpoint.detail);
        screen.draw(&frame.on_screen(viewpoint, size), size)?;
        match screen.wait(due)? {
            ScreenEvent::Signal(signal) => return Ok(Some(signal)),
            ScreenEvent::Keys(keys) if is_farewell(&keys) => return Ok(None),
            ScreenEvent::Keys(keys) => viewpoint.follow(&keys, &frame, size),
            ScreenEvent::TimeUp | ScreenEvent::Redraw => {}
        }
        if Instant::now() >= due {
            (scene, due) = (camera.next()?, Instant::now() + interval);
        }
    }
}

/// The end of the input, Escape by itself, `q` or Ctrl-D.
fn is_farewell(keys: &[u8]) -> bool {
    matches!(keys, [] | [0x1b]) || keys.iter().any(|key| b"qQ\x04".contains(key))
}
