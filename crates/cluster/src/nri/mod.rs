//! cpuherd as a plugin of the container runtime, through the Node Resource Interface.
//!
//! Changes travel only in replies. An unsolicited `UpdateContainers` can deadlock any released
//! runtime, so there is no way to send one.

mod convert;
mod disconnect;
mod framing;
mod link;
mod messages;
mod session;

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use cpuherd_k8s::nri::{Adjustment, Answer, Call, RuntimeState};
use cpuherd_model::ContainerId;

pub use disconnect::Disconnect;

use messages::EventKind;
use session::Session;

pub const SOCKET: &str = "/var/run/nri/nri.sock";

const FIRST_PAUSE: Duration = Duration::from_millis(10);
/// Short, since containers start unpinned for as long as we are away.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A connection that lasts this long was sound, so the next is tried at once.
const SOUND: Duration = Duration::from_secs(5);
/// The runtime can lose a reply that a hang-up follows at once, and it acknowledges none.
const LINGER: Duration = Duration::from_millis(250);

/// The runtime holds up every container's start and stop while it waits for a plugin, so no method
/// may wait for the runtime, or for a [`resync`].
pub trait Handler {
    /// Called after the reply to `Synchronize` has been sent, so slow work cannot time that out.
    /// The next event does wait for it.
    fn synchronized(&mut self, runtime_state: RuntimeState);

    /// The answer adjusts the container of [`Call::Create`] or [`Call::Update`], and no other.
    /// It must return by `deadline`, which leaves time to send the reply.
    fn call(&mut self, call: Call, deadline: Instant) -> Answer;

    /// Called once for each connection that ended or could not be made.
    fn disconnected(&mut self, why: &Disconnect);
}

/// Serves the runtime for ever, as `90-cpuherd`, and reconnects whenever it must.
pub fn serve(socket: &Path, plugin: &mut impl Handler) -> ! {
    let mut pause = FIRST_PAUSE;
    loop {
        let began = Instant::now();
        let why = serve_once(socket, plugin);
        if began.elapsed() >= SOUND {
            pause = FIRST_PAUSE;
        }
        plugin.disconnected(&why);
        thread::sleep(pause);
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

/// Serves one connection to its end, which is returned and not told to the plugin.
pub fn serve_once(socket: &Path, plugin: &mut impl Handler) -> Disconnect {
    let mut served = || -> Result<std::convert::Infallible, Disconnect> {
        let mut session = Session::open(socket, "cpuherd", &EventKind::ALL)?;
        plugin.synchronized(session.synchronize(|_| Vec::new())?);
        loop {
            session.answer_next(None, |call, deadline| plugin.call(call, deadline))?;
        }
    };
    let Err(why) = served();
    why
}

/// Lists the runtime's pods and containers over a short connection of its own, which finds those
/// that were never announced and leaves no gap in [`serve`].
///
/// `updates` gives changes by container id, and must be quick: the runtime is waiting. It applies
/// them afterwards and reports no failure, so read the cgroups back.
pub fn resync(
    socket: &Path,
    updates: impl FnOnce(&RuntimeState) -> Vec<(ContainerId, Adjustment)>,
) -> Result<RuntimeState, Disconnect> {
    // Subscribing to no event would mean all of them, so this takes the rarest.
    let mut session = Session::open(socket, "cpuherd-census", &[EventKind::PostUpdateContainer])?;
    let runtime_state = session.synchronize(updates)?;
    let end = Instant::now() + LINGER;
    while session.answer_next(Some(end), |_, _| Ok(Adjustment::default())).is_ok() {}
    Ok(runtime_state)
}
