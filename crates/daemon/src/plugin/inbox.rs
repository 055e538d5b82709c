//! Passes other threads' messages to the event loop, which alone touches the node.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use cpuherd_cluster::nri::{self, Disconnect};
use cpuherd_k8s::api::ApiEvent;
use cpuherd_k8s::nri::{Adjustment, Answer, Call, RuntimeState};
use cpuherd_k8s::{Fallback, Input};
use cpuherd_model::ContainerId;
use cpuherd_node::Fault;
use rustix::event::{EventfdFlags, eventfd};

pub enum Message {
    Input(Input),
    Call(Box<WaitingCall>),
}

pub struct WaitingCall {
    pub call: Call,
    pub since: Instant,
    /// After this the runtime has the answer of the [`Fallback`].
    pub deadline: Instant,
    pub reply: Sender<Answer>,
}

pub struct Inbox {
    messages: Receiver<Message>,
    pub sender: InboxSender,
}

#[derive(Clone)]
pub struct InboxSender {
    messages: Sender<Message>,
    eventfd: Arc<OwnedFd>,
    fallback: Arc<Mutex<Fallback>>,
}

impl Inbox {
    pub fn new() -> std::io::Result<Self> {
        let (sender, messages) = mpsc::channel();
        let eventfd = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        Ok(Self {
            messages,
            sender: InboxSender { messages: sender, eventfd, fallback: Arc::default() },
        })
    }

    /// All that is waiting.
    pub fn take(&self) -> Vec<Message> {
        let _ = rustix::io::read(self, &mut [0; 8]);
        self.messages.try_iter().collect()
    }

    pub fn wait(&self, timeout: Duration) -> Option<Message> {
        self.messages.recv_timeout(timeout).ok()
    }
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.sender.eventfd.as_fd()
    }
}

impl InboxSender {
    /// A daemon that is stopping has no use for it.
    fn send(&self, message: Message) {
        let _ = self.messages.send(message);
        let _ = rustix::io::write(&*self.eventfd, &1_u64.to_ne_bytes());
    }

    pub fn fallback(&self) -> MutexGuard<'_, Fallback> {
        self.fallback.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn send_api_event(&self, event: ApiEvent) {
        if let ApiEvent::Pods(update) = &event {
            self.fallback().note_pods(update);
        }
        self.send(Message::Input(Input::Api(event)));
    }

    pub fn serve_runtime(&self, socket: PathBuf) {
        let mut sender = self.clone();
        std::thread::spawn(move || nri::serve(&socket, &mut sender));
    }

    /// Asks the runtime what it has, and has it adjust those of the containers that it still has.
    pub fn resync(&self, socket: PathBuf, mut adjustments: Vec<(ContainerId, Adjustment)>) {
        let sender = self.clone();
        std::thread::spawn(move || {
            let runtime_state = nri::resync(&socket, |runtime_state| {
                adjustments
                    .retain(|(id, _)| runtime_state.containers.iter().any(|it| it.id == *id));
                adjustments
            });
            // Whatever is wrong with the runtime shows on the main connection too.
            sender.send(Message::Input(Input::Resynced(runtime_state.ok())));
        });
    }
}

impl nri::Handler for InboxSender {
    fn synchronized(&mut self, runtime_state: RuntimeState) {
        self.send(Message::Input(Input::Synchronized(runtime_state)));
    }

    fn call(&mut self, call: Call, deadline: Instant) -> Answer {
        let ((reply, replied), since) = (mpsc::channel(), Instant::now());
        // The fallback lets every other call go ahead, so only this one is worth a copy.
        let creation = matches!(call, Call::Create(..)).then(|| call.clone());
        self.send(Message::Call(Box::new(WaitingCall { call, since, deadline, reply })));
        match (replied.recv_timeout(deadline.saturating_duration_since(since)), creation) {
            (Ok(answer), _) => answer,
            (Err(RecvTimeoutError::Timeout), Some(creation)) => self.fallback().answer(&creation),
            // With a daemon that is stopping, a container starts as with none, and is found later.
            (Err(_), _) => Ok(Adjustment::default()),
        }
    }

    fn disconnected(&mut self, why: &Disconnect) {
        self.send(Message::Input(Input::Disconnected(Fault::new(why).with_remedy(why.remedy()))));
    }
}
