use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};
use std::{env, thread};

use cpuherd_cluster::nri::{self, Disconnect, Handler};
use cpuherd_fixtures::nri::{Proto, Runtime, container, frame, message, pod, resources};
use cpuherd_fixtures::{Rng, any_of};
use cpuherd_k8s::nri::{
    Adjustment, Call, Device, QuotaChange, Resources, RuntimeInfo, RuntimeState,
};
use cpuherd_model::{Bytes, Micros, Shares};

#[derive(Debug)]
enum Heard {
    RuntimeState(RuntimeState),
    Call(Box<Call>),
    End(Disconnect),
}

/// Acts on a container as its name says.
struct Recorder(Sender<Heard>);

impl Handler for Recorder {
    fn synchronized(&mut self, runtime_state: RuntimeState) {
        self.0.send(Heard::RuntimeState(runtime_state)).ok();
    }

    fn call(&mut self, event: Call, _: std::time::Instant) -> Result<Adjustment, String> {
        self.0.send(Heard::Call(event.clone().into())).ok();
        match event {
            Call::Create(_, subject) | Call::Update(_, subject, _) => match &*subject.name {
                "pinned" => Ok(pin()),
                "refused" => Err("no room".into()),
                _ => Ok(Adjustment::default()),
            },
            _ => Ok(pin()),
        }
    }

    fn disconnected(&mut self, why: &Disconnect) {
        self.0.send(Heard::End(why.clone())).ok();
    }
}

fn pin() -> Adjustment {
    let (cpus, mems) = ("2-3".parse().unwrap(), "1".parse().unwrap());
    Adjustment {
        cpus,
        mems,
        quota: Some(QuotaChange::Lifted),
        env: vec![("KEY".into(), "value".into())],
    }
}

fn listen() -> (tempfile::TempDir, PathBuf, UnixListener) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("nri.sock");
    let listener = UnixListener::bind(&path).unwrap();
    (folder, path, listener)
}

/// A plugin that serves one connection, which is configured.
fn connect() -> (Runtime, Receiver<Heard>) {
    let (_folder, path, listener) = listen();
    let (sender, heard) = channel();
    thread::spawn(move || {
        let mut plugin = Recorder(sender);
        let why = nri::serve_once(&path, &mut plugin);
        plugin.disconnected(&why);
    });
    let mut runtime = Runtime::accept(&listener);
    assert_eq!(runtime.configure(), 0x7ef);
    (runtime, heard)
}

fn synchronized() -> (Runtime, Receiver<Heard>) {
    let (mut runtime, heard) = connect();
    runtime.synchronize(&[], &[], 1);
    assert!(matches!(heard.recv().unwrap(), Heard::RuntimeState(_)));
    (runtime, heard)
}

/// Fails if the plugin panicked.
fn end(heard: &Receiver<Heard>) -> Disconnect {
    heard.iter().find_map(|one| if let Heard::End(why) = one { Some(why) } else { None }).unwrap()
}

fn event(heard: &Receiver<Heard>) -> Call {
    if let Ok(Heard::Call(event)) = heard.recv() { Some(*event) } else { None }.unwrap()
}

fn about(name: &str) -> Proto {
    let asked = resources(2000, 1 << 30, "4-5");
    let subject = container("c1", "web", name, &asked);
    Proto::new().with(1, pod("web", "/kubepods/pod1", &asked)).with(2, subject)
}

fn many(count: usize) -> Vec<Proto> {
    (0..count).map(|n| container(&format!("{n:064}"), "web", "app", &Proto::new())).collect()
}

#[test]
fn both_ends_match_the_bytes_recorded_from_containerd() {
    let registration = |name: &str, index: &str| {
        let named = Proto::new().with(1, "nri.pkg.api.v1alpha1.Runtime").with(2, "RegisterPlugin");
        frame(2, &message(1, 1, &named.with(3, Proto::new().with(1, name).with(2, index)).0))
    };
    let recorded = b"\0\0\0\x02\0\0\0\x41\0\0\0\x37\0\0\0\x01\x01\0\
        \x0a\x1cnri.pkg.api.v1alpha1.Runtime\x12\x0eRegisterPlugin\x1a\x07\x0a\x01p\x12\x0210";
    assert_eq!(registration("p", "10"), recorded);
    assert_eq!(frame(2, &message(1, 2, &[])), b"\0\0\0\x02\0\0\0\x0a\0\0\0\0\0\0\0\x01\x02\0");
    assert_eq!(connect().0.registration, registration("cpuherd", "90"));
}

#[test]
fn a_synchronize_gives_one_census_whole_or_split() {
    for per_part in [100, 3] {
        let (mut runtime, heard) = connect();
        assert_eq!(runtime.synchronize(&about("app").all(1), &many(10), per_part), []);
        let Heard::RuntimeState(runtime_state) = heard.recv().unwrap() else { panic!("no census") };
        assert_eq!((runtime_state.pods.len(), runtime_state.containers.len()), (1, 10));
        assert_eq!(runtime_state.runtime.version, "1.7.24");
    }
}

#[test]
fn a_creation_is_read_and_adjusted_or_refused() {
    let (mut runtime, heard) = synchronized();
    let adjust = runtime.call("CreateContainer", &about("pinned")).unwrap().at(&[1]);
    let cpu = adjust.at(&[6, 2, 2]);
    assert_eq!((cpu.text(6), cpu.text(7), cpu.at(&[2]).integer(1)), ("2-3".into(), "1".into(), -1));
    assert_eq!(adjust.all(4), [Proto::new().with(1, "KEY").with(2, "value")]);

    let Call::Create(pod, subject) = event(&heard) else { panic!("another event") };
    assert_eq!((&*pod.uid, &*pod.cgroup_parent), ("uid-web", "/kubepods/pod1"));
    assert_eq!((pod.annotations.len(), &pod.resources), (6, &subject.resources));
    let Resources { shares, quota, memory, cpus, .. } = subject.resources;
    assert_eq!((shares, quota), (Some(Shares(2048)), Some(Micros(200_000))));
    assert_eq!((memory, cpus.to_string()), (Some(Bytes(1 << 30)), "4-5".into()));
    let fuse = Device { path: "/dev/fuse".into(), is_char: true, major: 10, minor: 229 };
    assert_eq!(subject.devices, [fuse]);

    assert_eq!(runtime.call("CreateContainer", &about("refused")), Err((2, "no room".into())));
    assert_eq!(runtime.call("Novelty", &Proto::new()).unwrap_err().0, 12);
}

#[test]
fn an_update_is_sent_only_for_a_change() {
    let (mut runtime, _heard) = synchronized();
    assert_eq!(runtime.call("UpdateContainer", &about("app")), Ok(Proto::new()));
    let update = runtime.call("UpdateContainer", &about("pinned")).unwrap().at(&[1]);
    assert_eq!((update.text(1), update.at(&[2, 1, 2]).text(6)), ("c1".into(), "2-3".into()));
}

#[test]
fn an_event_is_the_same_by_its_own_method_and_by_state_change() {
    let (mut runtime, heard) = synchronized();
    let cases = [
        (1, "RunPodSandbox", "RunPod("),
        (2, "StopPodSandbox", "StopPod("),
        (3, "RemovePodSandbox", "RemovePod("),
        (6, "StartContainer", "Start("),
        (7, "PostStartContainer", "Started("),
        (9, "PostUpdateContainer", "Updated("),
        (10, "StopContainer", "Stop("),
        (11, "RemoveContainer", "Remove("),
    ];
    let request = about("app");
    for (number, method, variant) in cases {
        let old = Proto::new().number(1, number).with(2, request.at(&[1]));
        assert_eq!(runtime.call("StateChange", &old.with(3, request.at(&[2]))), Ok(Proto::new()));
        assert_eq!(runtime.call(method, &request), Ok(Proto::new()));
        let first = event(&heard);
        assert!(format!("{first:?}").starts_with(variant), "{method}");
        assert_eq!(first, event(&heard));
    }
}

#[test]
fn bad_messages_and_late_replies_each_end_in_a_new_connection() {
    let (_folder, path, listener) = listen();
    let (sender, heard) = channel();
    thread::spawn(move || nri::serve(&path, &mut Recorder(sender)));
    let huge = [0x7f, 0, 0, 0, 0, 0, 0, 1, 1, 0];
    let cases = [
        ("Oversized", [&[0, 0, 0, 1][..], &huge].concat()),
        ("Oversized", frame(1, &huge)),
        ("Malformed", frame(7, b"x")),
        ("Malformed", frame(1, &message(5, 1, &[0xff; 3]))),
        ("CutOff", frame(1, &message(5, 1, &[0; 9])[..14])),
        ("Refused", frame(2, &message(1, 2, &Proto::new().with(1, [8, 3]).0))),
    ];
    for (expected, bytes) in cases {
        let mut runtime = Runtime::accept(&listener);
        runtime.configure();
        runtime.synchronize(&[], &[], 1);
        runtime.send(&bytes);
        runtime.finish();
        let why = end(&heard);
        assert!(format!("{why:?}").starts_with(expected), "{why}, not {expected}");
    }

    let mut runtime = Runtime::accept(&listener);
    runtime.configure();
    runtime.timeout = Duration::from_nanos(1);
    runtime.synchronize(&[], &[], 1);
    runtime.await_hang_up();
    let Heard::End(why) = heard.recv().unwrap() else { panic!("a late census was passed on") };
    assert!(why.remedy().contains("plugin_request_timeout"), "{why}");
    assert_eq!(Runtime::accept(&listener).plugin(), "cpuherd");
}

#[test]
fn a_census_sends_a_large_reply_and_answers_stragglers() {
    let (_folder, path, listener) = listen();
    let pin_all =
        |all: &RuntimeState| all.containers.iter().map(|c| (c.id.clone(), pin())).collect();
    let asking = thread::spawn(move || nri::resync(&path, pin_all));
    let mut runtime = Runtime::accept(&listener);
    assert_eq!((&*runtime.plugin(), runtime.configure()), ("cpuherd-census", 0x100));
    let request = runtime.request("Synchronize", &Proto::new().with_all(2, many(200)));
    let straggler = Proto::new().with(1, "nri.pkg.api.v1alpha1.Plugin").with(2, "RunPodSandbox");
    runtime.send(&[frame(1, &request), frame(1, &message(7, 1, &straggler.0))].concat());
    let updates = runtime.reply().unwrap().all(1);
    assert_eq!(updates.iter().filter(|update| update.integer(3) == 1).count(), 200);
    // Its id is that of the call which is now counted.
    runtime.request("RunPodSandbox", &Proto::new());
    assert_eq!(runtime.reply(), Ok(Proto::new()));
    runtime.await_hang_up();
    assert_eq!(asking.join().unwrap().unwrap().containers.len(), 200);
}

#[test]
fn a_missing_socket_means_that_nri_is_off() {
    let why = nri::resync(&listen().0.path().join("none"), |_| Vec::new()).unwrap_err();
    assert!(why.remedy().contains("disable = false"), "{why}");
}

fn cut_into_frames(rng: &mut Rng, mut bytes: &[u8]) -> Vec<u8> {
    let (mut frames, most) = (Vec::new(), any_of(rng, &[3, 40, 9000]));
    while !bytes.is_empty() {
        frames.extend(frame(1, bytes.split_off(..rng.usize(..=most).min(bytes.len())).unwrap()));
    }
    frames
}

/// `CPUHERD_FUZZ_SECONDS` makes it go on to further seeds.
#[test]
fn fuzzed_cuts_change_nothing_and_fuzzed_damage_ends_cleanly() {
    let seconds = env::var("CPUHERD_FUZZ_SECONDS").map_or(0, |text| text.parse().unwrap());
    let began = Instant::now();
    for seed in (0..).take_while(|&seed| seed < 200 || began.elapsed().as_secs() < seconds) {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let (mut runtime, heard) = synchronized();
        let whole = runtime.call("CreateContainer", &about("pinned"));
        let mut request = runtime.request("CreateContainer", &about("pinned"));
        for piece in cut_into_frames(rng, &request).chunks(rng.usize(5..5000)) {
            runtime.send(piece);
        }
        assert_eq!((runtime.reply(), event(&heard)), (whole, event(&heard)));

        let damage = |rng: &mut Rng, bytes: &mut [u8]| {
            for _ in 0..rng.u8(..4) {
                let near_an_end = rng.usize(..200);
                let places = [near_an_end, bytes.len() - 1 - near_an_end, rng.usize(..bytes.len())];
                bytes[any_of(rng, &places)] = rng.u8(..);
            }
        };
        damage(rng, &mut request);
        let mut frames = cut_into_frames(rng, &request);
        if rng.bool() {
            damage(rng, &mut frames);
            frames.truncate(rng.usize(..frames.len() * 2));
        }
        runtime.send(&frames);
        runtime.finish();
        assert!(!end(&heard).remedy().is_empty());
    }
}

#[test]
fn a_runtime_is_fenced_by_its_name_and_version() {
    let cases = [
        ("containerd", "1.7.24~ds1", false),
        ("containerd", "v1.7.26", true),
        ("v2", "v2.0.2-k3s2", false),
        ("v2", "2.0.3+unknown", true),
        ("containerd", "v2.1.4", true),
        ("containerd", "0123abc.m", false),
        ("containerd", "", false),
        ("cri-o", "1.35.0", false),
    ];
    for (name, version, expected) in cases {
        let runtime = RuntimeInfo { name: name.into(), version: version.into() };
        assert_eq!(runtime.is_fenced(), expected, "{name} {version}");
    }
}
