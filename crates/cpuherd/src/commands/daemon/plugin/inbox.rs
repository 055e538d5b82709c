//! Passes other threads' events to the event loop, which alone touches the node.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use cpuherd_cluster::api;
use cpuherd_cluster::nri::{self, Change, Disconnect, Event, RuntimeState};
use cpuherd_node::Fault;
use rustix::event::{EventfdFlags, eventfd};

use super::deadline::Fallback;

pub enum Message {
    Synchronized(RuntimeState),
    Call(Box<Call>),
    Disconnected(Fault),
    /// The answer to [`Post::start_resync`].
    Resynced(Option<RuntimeState>),
    Api(api::ApiEvent),
}

/// An event that the runtime is waiting on.
pub struct Call {
    pub event: Event,
    pub since: Instant,
    /// After this the runtime has the answer of the [`Fallback`].
    pub deadline: Instant,
    pub answer: Sender<Result<Change, String>>,
}

pub struct Inbox {
    messages: Receiver<Message>,
    pub post: Post,
}

#[derive(Clone)]
pub struct Post {
    sender: Sender<Message>,
    bell: Arc<OwnedFd>,
}

impl Inbox {
    pub fn new() -> std::io::Result<Self> {
        let (sender, messages) = mpsc::channel();
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        Ok(Self { messages, post: Post { sender, bell } })
    }

    /// All that is waiting.
    pub fn take(&self) -> Vec<Message> {
        let _ = rustix::io::read(&*self.post.bell, &mut [0; 8]);
        self.messages.try_iter().collect()
    }

    pub fn wait(&self, timeout: Duration) -> Option<Message> {
        self.messages.recv_timeout(timeout).ok()
    }
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.post.bell.as_fd()
    }
}

impl Post {
    /// A daemon that is stopping has no use for it.
    pub fn send(&self, message: Message) {
        let _ = self.sender.send(message);
        let _ = rustix::io::write(&*self.bell, &1_u64.to_ne_bytes());
    }

    pub fn serve_runtime(&self, socket: PathBuf, fallback: Fallback) {
        let mut server = NriServer { post: self.clone(), fallback };
        std::thread::spawn(move || nri::serve(&socket, &mut server));
    }

    /// Asks the runtime what it has, and has it make `changes` to its containers.
    pub fn start_resync(&self, socket: PathBuf, mut changes: Vec<(String, Change)>) {
        let post = self.clone();
        std::thread::spawn(move || {
            let runtime_state = nri::resync(&socket, |runtime_state| {
                changes.retain(|(id, _)| runtime_state.containers.iter().any(|one| one.id == *id));
                changes
            });
            // Whatever is wrong with the runtime shows on the main connection too.
            post.send(Message::Resynced(runtime_state.ok()));
        });
    }
}

struct NriServer {
    post: Post,
    fallback: Fallback,
}

impl nri::Plugin for NriServer {
    fn synchronized(&mut self, runtime_state: RuntimeState) {
        self.post.send(Message::Synchronized(runtime_state));
    }

    fn event(&mut self, event: Event, deadline: Instant) -> Result<Change, String> {
        let ((answer, answered), since) = (mpsc::channel(), Instant::now());
        // The fallback lets every other call go ahead, so only this one is worth a copy.
        let creation = matches!(event, Event::Create(..)).then(|| event.clone());
        let call = Call { event, since, deadline, answer };
        self.post.send(Message::Call(Box::new(call)));
        match answered.recv_timeout(deadline.saturating_duration_since(since)) {
            Ok(answer) => answer,
            Err(RecvTimeoutError::Timeout) => {
                creation.map_or(Ok(Change::default()), |event| self.fallback.answer(&event))
            }
            // The daemon is stopping. The container starts as with no plugin, and is found later.
            Err(RecvTimeoutError::Disconnected) => Ok(Change::default()),
        }
    }

    fn disconnected(&mut self, why: &Disconnect) {
        self.post.send(Message::Disconnected(Fault::new(why).with_remedy(why.remedy())));
    }
}
