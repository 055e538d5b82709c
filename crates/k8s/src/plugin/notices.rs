//! Tells a pod's owner each thing once. The kubelet retries a container for ever, and every
//! synchronization looks at it again.

use cpuherd_engine::kubernetes::{Notice, NoticeKind};
use cpuherd_model::{PodKey, PodUid};
use cpuherd_node::LogLevel;

use crate::api::ClusterEvent;
use crate::{Effect, Environment};

#[derive(Debug, Default)]
pub struct Notices {
    sent: Vec<Notice>,
}

impl Notices {
    /// Logs a notice and sends it as an event of its pod, unless that was done before.
    pub fn send(&mut self, notice: Notice, env: &mut dyn Environment) {
        // The words of a refusal change with what is free.
        let is_refusal = |one: &Notice| one.kind == NoticeKind::CannotPin && one.uid == notice.uid;
        if self.sent.iter().any(|sent| *sent == notice || (is_refusal(sent) && is_refusal(&notice)))
        {
            return;
        }
        self.sent.retain(|sent| notice.kind != NoticeKind::Pinned || !is_refusal(sent));
        let is_warning = notice.kind.is_warning();
        let severity = if is_warning { LogLevel::Warning } else { LogLevel::Routine };
        env.log(severity, notice.kind.code(), &notice);
        let key = PodKey { namespace: notice.namespace.clone(), name: notice.name.clone() };
        env.emit(Effect::Event(ClusterEvent {
            pod: Some((key, notice.uid.clone())),
            is_warning,
            reason: notice.kind.reason(),
            message: notice.message.clone(),
            occasion: String::new(),
        }));
        self.sent.push(notice);
    }

    pub fn forget(&mut self, uid: &PodUid) {
        self.sent.retain(|notice| notice.uid != *uid);
    }
}
