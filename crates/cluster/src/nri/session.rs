//! One connection: registration, `Configure`, `Synchronize`, then events.

use std::path::Path;
use std::time::{Duration, Instant};

use cpuherd_k8s::nri::{Adjustment, Answer, Call, RuntimeInfo, RuntimeState};
use cpuherd_model::ContainerId;
use prost::Message;
use prost::bytes::Bytes;

use super::framing::Channel;
use super::link::Link;
use super::messages::{self, EventKind, EventRequest, Response, TtrpcRequest, TtrpcStatus};
use super::{Disconnect, convert};

/// Late among plugins, so that cpuherd sees the resources and devices that others add.
const INDEX: &str = "90";
/// The runtime takes plugins one at a time.
const TURN: Duration = Duration::from_secs(30);

/// gRPC's status codes.
const OK: i32 = 0;
const UNKNOWN: i32 = 2;
const UNIMPLEMENTED: i32 = 12;

pub struct Session {
    link: Link,
    events: i32,
    /// When `Synchronize` is given up, if ever.
    turn_ends: Option<Instant>,
}

/// A call from the runtime, which awaits its reply.
struct Pending {
    id: u32,
    /// With its service, if that is not the plugin's.
    method: String,
    began: Instant,
    limit: Duration,
    /// How long before the limit the reply must have left.
    margin: Duration,
}

impl Session {
    /// Connects, and asks to be registered. `Configure` may overtake the reply, so that is not
    /// waited for.
    pub fn open(socket: &Path, name: &str, events: &[EventKind]) -> Result<Self, Disconnect> {
        let mut link = Link::connect(socket)?;
        let plugin =
            messages::RegisterPluginRequest { plugin_name: name.into(), plugin_idx: INDEX.into() };
        let request = TtrpcRequest {
            service: messages::RUNTIME_SERVICE.into(),
            method: "RegisterPlugin".into(),
            payload: plugin.encode_to_vec().into(),
            timeout_nano: 0,
        };
        link.send(Channel::Runtime, 1, &request.encode_to_vec())?;
        Ok(Self { link, events: EventKind::mask(events), turn_ends: Some(Instant::now() + TURN) })
    }

    /// Serves calls up to the last part of `Synchronize`, whose reply carries `updates`.
    pub fn synchronize(
        &mut self,
        updates: impl FnOnce(&RuntimeState) -> Vec<(ContainerId, Adjustment)>,
    ) -> Result<RuntimeState, Disconnect> {
        let mut runtime_state = RuntimeState::default();
        let mut clock = None;
        let last = loop {
            let (mut call, payload) = self.next_call(self.turn_ends)?;
            match call.method.as_str() {
                "Configure" => runtime_state.runtime = self.configure(call, decode(payload)?)?,
                "Synchronize" => {
                    // All parts share one time-out. When it passes, containerd 1.7.24 neither
                    // enrols the plugin nor hangs up, so a reply that was close counts as late.
                    (call.began, call.limit) = *clock.get_or_insert((call.began, call.limit));
                    call.margin = call.limit / 10;
                    let part: messages::SynchronizeRequest = decode(payload)?;
                    runtime_state.pods.extend(part.pods.into_iter().map(Into::into));
                    runtime_state.containers.extend(part.containers.into_iter().map(Into::into));
                    if !part.more {
                        break call;
                    }
                    let more = messages::SynchronizeResponse { update: Vec::new(), more: true };
                    self.succeed(call, &more)?;
                }
                _ => self.answer(call, payload, |_, _| Ok(Adjustment::default()))?,
            }
        };
        // CRI-O would fail the whole synchronization for one container that has just ended.
        let update = (updates(&runtime_state).into_iter())
            .filter_map(|(id, change)| convert::update(id, &change))
            .map(|update| messages::ContainerUpdate { ignore_failure: true, ..update })
            .collect();
        self.succeed(last, &messages::SynchronizeResponse { update, more: false })?;
        Ok(runtime_state)
    }

    /// Serves one call, which must begin by `deadline`.
    pub fn answer_next(
        &mut self,
        deadline: Option<Instant>,
        handle: impl FnOnce(Call, Instant) -> Answer,
    ) -> Result<(), Disconnect> {
        let (call, payload) = self.next_call(deadline)?;
        self.answer(call, payload, handle)
    }

    fn configure(
        &mut self,
        mut call: Pending,
        request: messages::ConfigureRequest,
    ) -> Result<RuntimeInfo, Disconnect> {
        self.link.timeout = call.limit;
        if let Ok(millis @ 1..) = u64::try_from(request.request_timeout_ms) {
            self.link.timeout = Duration::from_millis(millis);
            // A runtime this new hangs up if it fails. It may first wait out a container's grace
            // period, and the starts that queue meanwhile would pass a plugin that had left.
            self.turn_ends = None;
        }
        call.limit = call.limit.max(self.link.timeout);
        self.succeed(call, &messages::ConfigureResponse { events: self.events })?;
        Ok(RuntimeInfo { name: request.runtime_name, version: request.runtime_version })
    }

    fn answer(
        &mut self,
        call: Pending,
        payload: Bytes,
        handle: impl FnOnce(Call, Instant) -> Answer,
    ) -> Result<(), Disconnect> {
        let (kind, request) = match call.method.as_str() {
            "Configure" | "Synchronize" => {
                return Err(Disconnect::malformed(format_args!("a second {}", call.method)));
            }
            "Shutdown" => return self.succeed(call, &()).and(Err(Disconnect::Closed)),
            "StateChange" => {
                let messages::StateChangeEvent { event, pod, container } = decode(payload)?;
                let Some(kind) = EventKind::of_number(event) else {
                    return self.succeed(call, &());
                };
                (kind, EventRequest { pod, container, linux_resources: None })
            }
            method => {
                let Some(kind) = EventKind::of_method(method) else {
                    return self.fail(call, UNIMPLEMENTED, "no such method".into());
                };
                (kind, decode(payload)?)
            }
        };
        let subject = request.container.as_ref().map(|container| ContainerId::from(&container.id));
        let deadline = call.began + call.limit / 4 * 3;
        match (handle(convert::call(kind, request)?, deadline), kind) {
            (Err(reason), _) => self.fail(call, UNKNOWN, reason),
            (Ok(change), EventKind::CreateContainer) => {
                let adjust = convert::adjustment(change);
                self.succeed(call, &messages::CreateContainerResponse { adjust })
            }
            (Ok(change), EventKind::UpdateContainer) => {
                let update = Vec::from_iter(subject.and_then(|id| convert::update(id, &change)));
                self.succeed(call, &messages::UpdateContainerResponse { update })
            }
            (Ok(_), _) => self.succeed(call, &()),
        }
    }

    fn next_call(&mut self, deadline: Option<Instant>) -> Result<(Pending, Bytes), Disconnect> {
        loop {
            let (message, began) = self.link.receive(deadline)?;
            if message.channel == Channel::Runtime {
                // The registration is the only call that we make.
                match decode::<Response>(message.body)?.status {
                    Some(status) if status.code != OK => {
                        return Err(Disconnect::Refused(status.message));
                    }
                    _ => continue,
                }
            }
            let TtrpcRequest { service, method, payload, timeout_nano } = decode(message.body)?;
            let is_ours = service == messages::PLUGIN_SERVICE;
            let method = if is_ours { method } else { format!("{service}/{method}") };
            let limit = match timeout_nano {
                0 => self.link.timeout,
                // Below zero, the time was up before the call was sent.
                nanos => Duration::from_nanos(nanos.max(1).unsigned_abs()),
            };
            let call = Pending { id: message.call, method, began, limit, margin: Duration::ZERO };
            return Ok((call, payload));
        }
    }

    fn succeed(&mut self, call: Pending, reply: &impl Message) -> Result<(), Disconnect> {
        self.reply(call, &Response { status: None, payload: reply.encode_to_vec().into() })
    }

    fn fail(&mut self, call: Pending, code: i32, message: String) -> Result<(), Disconnect> {
        let status = Some(TtrpcStatus { code, message });
        self.reply(call, &Response { status, payload: Bytes::new() })
    }

    /// After a late reply the runtime carries on without us, so only a new connection helps.
    fn reply(&mut self, call: Pending, response: &Response) -> Result<(), Disconnect> {
        let Pending { id, method, began, limit, margin } = call;
        let sent = self.link.send(Channel::Plugin, id, &response.encode_to_vec());
        match sent {
            _ if began.elapsed() + margin > limit => Err(Disconnect::Late { method, limit }),
            Err(Disconnect::Closed) => Err(Disconnect::Abandoned { method }),
            sent => sent,
        }
    }
}

fn decode<T: Message + Default>(bytes: Bytes) -> Result<T, Disconnect> {
    T::decode(bytes).map_err(Disconnect::malformed)
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use cpuherd_fixtures::nri::{Proto, Runtime, frame};

    use super::*;

    #[test]
    fn only_a_runtime_that_would_not_hang_up_is_given_up() {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("nri.sock");
        let listener = UnixListener::bind(&socket).unwrap();
        let cases = [("NRI 0.6", Proto::new(), true), ("0.7", Proto::new().number(5, 2000), false)];
        for (version, configure, has_deadline) in cases {
            let mut session = Session::open(&socket, "test", &EventKind::ALL).unwrap();
            let mut runtime = Runtime::accept(&listener);
            let request = runtime.request("Configure", &configure);
            runtime.send(&[frame(1, &request), frame(7, b"ends the wait")].concat());
            assert!(matches!(session.synchronize(|_| Vec::new()), Err(Disconnect::Malformed(_))));
            assert_eq!(session.turn_ends.is_some(), has_deadline, "{version}");
        }
    }
}
