//! Keeps a repair from racing the kubelet: tells whether it could write now, stops it, and starts it.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use cpuherd_doctor::NodeEvidence;
use cpuherd_doctor::node::ProcessRole;
use cpuherd_host::{Root, Service, ServiceState};
use cpuherd_model::Pid;

const TIMEOUT: Duration = Duration::from_mins(3);
/// How long a kubelet must go on running once it looks healthy.
const STEADY: Duration = Duration::from_secs(5);
const GLANCE: Duration = Duration::from_secs(1);
/// The device manager makes it anew, and starts only after both checkpoints have been accepted.
const LAST_TO_START: &str = "device-plugins/kubelet.sock";

pub struct KubeletControl<'a> {
    root: &'a Root,
    pid: Option<Pid>,
    service: Option<Service>,
    folder: std::path::PathBuf,
    healthz: Option<SocketAddr>,
}

/// A start that has been queued.
pub struct Start {
    old_socket: Option<SystemTime>,
}

impl<'a> KubeletControl<'a> {
    /// `from_its_unit` says that systemd is waiting for this command before it starts the kubelet.
    pub fn new(root: &'a Root, node: &NodeEvidence, from_its_unit: bool) -> anyhow::Result<Self> {
        let found = node.configuration.as_ref();
        let unit = found.and_then(|found| found.unit.as_deref()).unwrap_or("kubelet.service");
        let service = if from_its_unit { None } else { Service::find(root, unit)? };
        // From a debug pod, the node's loopback address is out of reach.
        let healthz = found.filter(|_| root.is_host()).and_then(|found| {
            let port =
                u16::try_from(found.effective["healthzPort"].as_u64().unwrap_or(10248)).ok()?;
            let address =
                found.effective["healthzBindAddress"].as_str().and_then(|text| text.parse().ok());
            (port > 0).then(|| SocketAddr::new(address.unwrap_or(Ipv4Addr::LOCALHOST.into()), port))
        });
        // An unpacked snapshot only remembers a process.
        let pid = node
            .processes_in(ProcessRole::Kubelet)
            .next()
            .filter(|_| root.exists("/proc/self") || !root.exists(cpuherd_host::FACTS));
        Ok(Self {
            root,
            pid: pid.map(|process| process.pid),
            service,
            folder: cpuherd_host::kubelet_folder(found),
            healthz,
        })
    }

    /// Why its files must not be written now, if they must not.
    pub fn why_not_now(&self) -> anyhow::Result<Option<String>> {
        let state = self.service.as_ref().map(Service::state).transpose()?;
        Ok(match (self.service.as_ref().zip(state), self.pid) {
            (Some((service, ServiceState::Looping | ServiceState::Changing)), _) => Some(format!(
                "systemd keeps starting {}, which would race the repair. Add --restart, or stop it first.",
                service.unit()
            )),
            (Some((service, ServiceState::Running)), _) => Some(format!(
                "{} is running, and would overwrite the repair. Add --restart, or stop it first.",
                service.unit()
            )),
            (_, Some(pid)) => Some(format!(
                "The kubelet is running as PID {pid}, and would overwrite the repair. Stop it first."
            )),
            (_, None) => None,
        })
    }

    fn service(&self) -> anyhow::Result<&Service> {
        self.service.as_ref().context("--restart needs systemd, which is not running there; stop and start the kubelet yourself")
    }

    pub fn check_restartable(&self) -> anyhow::Result<()> {
        self.service().map(drop)
    }

    pub fn is_up(&self) -> anyhow::Result<bool> {
        Ok(self.service()?.state()? == ServiceState::Running)
    }

    pub fn stop(&self) -> anyhow::Result<()> {
        Ok(self.service()?.stop()?)
    }

    pub fn start(&self) -> anyhow::Result<Start> {
        let start = Start { old_socket: self.socket_time() };
        self.service()?.start()?;
        Ok(start)
    }

    /// Returns what is wrong if it does not become healthy.
    pub fn await_health(&self, &Start { old_socket }: &Start) -> anyhow::Result<Option<String>> {
        let service = self.service()?;
        let (deadline, mut healthy_since) = (Instant::now() + TIMEOUT, None);
        while Instant::now() < deadline {
            std::thread::sleep(GLANCE);
            match service.state()? {
                ServiceState::Stopped | ServiceState::Looping => {
                    return Ok(Some(format!(
                        "{} exited again. `cpuherd doctor` says why.",
                        service.unit()
                    )));
                }
                ServiceState::Running
                    if self.socket_time() > old_socket && self.healthz.is_none_or(answers_ok) =>
                {
                    if healthy_since.get_or_insert_with(Instant::now).elapsed() >= STEADY {
                        return Ok(None);
                    }
                }
                _ => healthy_since = None,
            }
        }
        Ok(Some(format!(
            "{} is not healthy after {} s. `cpuherd doctor` may say why.",
            service.unit(),
            TIMEOUT.as_secs()
        )))
    }

    /// Most kubelets keep it in the usual folder, whatever their `--root-dir`.
    fn socket_time(&self) -> Option<SystemTime> {
        let time = |folder: &Path| {
            self.root.resolve(folder.join(LAST_TO_START)).ok()?.metadata().ok()?.modified().ok()
        };
        time(&self.folder).max(time(&cpuherd_host::kubelet_folder(None)))
    }
}

fn answers_ok(address: SocketAddr) -> bool {
    const WAIT: Duration = Duration::from_secs(5);
    let ask = || -> std::io::Result<bool> {
        let (mut stream, mut status) = (TcpStream::connect_timeout(&address, WAIT)?, [0; 12]);
        stream.set_read_timeout(Some(WAIT))?;
        stream.write_all(b"GET /healthz HTTP/1.0\r\n\r\n")?;
        stream.read_exact(&mut status)?;
        Ok(status.ends_with(b" 200"))
    };
    ask().unwrap_or(false)
}
