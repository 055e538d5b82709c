//! Random tokens are planted all over a node, and none may reach its snapshot.

use std::fs;
use std::panic::catch_unwind;
use std::path::{Path, PathBuf};
use std::process::Command;

use cpuherd_fixtures::releases::Release;
use cpuherd_fixtures::{Rng, any_of, one_in};

use crate::node::{Node, PINNED};
use crate::snapshot::snapshot_of;
use crate::{cpuherd, data};

/// Where people and programs put secrets, with `#` for each. Text is added to the file that is there.
#[rustfmt::skip]
const PLACES: &[(&str, &str)] = &[
    ("etc/default/kubelet", "KUBELET_EXTRA_ARGS=--manifest-url=https://a.example/b?sig=# --manifest-url-header=X:# --x #\nKEY=#\nexport P='http://bob:#@proxy:1'"),
    ("var/lib/kubelet/kubeadm-flags.env", "KUBELET_KUBEADM_ARGS=--node-labels=a=# --provider-id=# --max-pods=# # --#"),
    ("etc/systemd/system/kubelet.service.d/20.conf", "[Service]\nEnvironment=\"A=1\" \"B=#\"\nExecStartPre=/bin/sh -c \"curl -u bob:# a.example\""),
    ("var/lib/kubelet/config.yaml", "staticPodURL: https://#@a.example\nstaticPodURLHeader:\n  #: [#]\nproviderID: #\n#: #\nfeatureGates: {#: true}"),
    ("var/lib/kubelet/config.yaml", "staticPodURLHeader:\n  Cookie: [\"a=#\"]\nkubeReserved:\n\tcpu: #"),
    ("var/lib/kubelet/config.yaml", "topologyManagerPolicy: #\nevictionHard: {#: #}\nclusterDomain: *#"),
    ("etc/rancher/k3s/config.yaml", "token: K10::server:#\ndatastore-endpoint: \"postgres://k3s:#@db/k3s\""),
    ("etc/rancher/rke2/config.yaml.d/50.yaml", "{\"kubelet-arg\": [\"max-pods=9\", \"provider-id=#\"], \"token\": \"#\"}"),
    ("etc/cpuherd/config.yaml", "note: #\nisolation: #"),
    ("etc/containerd/config.toml", "password = \"#\""),
    ("etc/kubernetes/admin.conf", "token: #"),
    ("var/lib/kubelet/dra_manager_state", "{\"data\": \"{\\\"#\\\": \\\"#\\\"}\", \"checksum\": 1}"),
    ("var/lib/kubelet/memory_manager_state", "{\"policyName\": \"None\", \"machineState\": {}, \"#\": [\"#\"]}"),
    ("proc/7/cmdline", "--bootstrap-token\0#\0--x=#"),
    ("proc/7/environ", "A=#"),
    ("proc/8/cmdline", "\0--token=#"),
    ("proc/1/mountinfo", "9 1 0:9 / /# rw - cifs //#/a rw,password=#\n8 1 0:8 / /sys/fs/cgroup rw - cgroup2 # rw,#"),
    ("proc/sys/kernel/osrelease", "6.12.0-#"),
    ("var/log/kubelet.log", "I1225 10:00:00.000000 70 flags.go:64] FLAG: --manifest-url-header=\"X:#\""),
    ("var/log/kubelet.log", "E1225 10:00:01.000000 70 a.go:1] \"Unhandled Error\" err=<\n\tcontainer &Container{Args:[-p#],Env:[{Name:A,Value:a\n\t#}]} TopologyAffinityError\n >"),
    ("var/log/kubelet.log", "E1225 10:00:02.000000 70 a.go:1] \"ExecSync cmd failed\" err=\"SMTAlignmentError #\" cmd=[\"a\",\"#\"]"),
    ("var/log/kubelet.log", "E1225 10:00:03.000000 70 run.go:72] \"command failed\" err=\"the moon is wrong: Get https://a.example/?sig=#: #\" key=\"#\""),
    ("var/log/kubelet.log", "E1225 10:00:04.000000 70 a.go:1] \"Failed to start ContainerManager\" err=\"could not restore state from checkpoint: #\""),
];

struct Planter {
    rng: Rng,
    tokens: Vec<String>,
}

impl Planter {
    fn token(&mut self) -> String {
        let alphabets =
            ["0123456789abcdef", "abcdefghijklmnopqrstuvwxyz", "ABCDEFGHJKmnpqrstuvw23456789"];
        let (alphabet, length) = (any_of(&mut self.rng, &alphabets), self.rng.usize(20..40));
        // A number is not a token, and nor is one with a unit.
        let rest = (0..length).map(|_| char::from(any_of(&mut self.rng, alphabet.as_bytes())));
        self.tokens.push(std::iter::once('c').chain(rest).collect());
        self.tokens.last().unwrap().clone()
    }

    fn add(&mut self, node: &Node, (path, text): (&str, &str)) {
        let mut all = fs::read_to_string(node.path(path)).unwrap_or_default();
        all.extend(text.chars().map(|c| if c == '#' { self.token() } else { c.into() }));
        node.put(path, &(all + "\n"));
    }

    /// As a word of its own, since one that is joined to a path or a name is part of that.
    fn damage(&mut self, file: &Path) {
        let (mut text, token) = (fs::read_to_string(file).unwrap(), self.token());
        let breaks: Vec<_> =
            text.match_indices('\n').map(|(at, _)| at).chain([text.len()]).collect();
        let at = any_of(&mut self.rng, &breaks);
        match self.rng.u8(..4) {
            0 => text = token,
            1 if !file.ends_with("cgroup") => text.insert_str(at, &format!(" # {token}")),
            2 => text.insert_str(at, &format!("\n{token}={token}")),
            _ => text.insert_str(at, &format!("\n{token}: {token}")),
        }
        fs::write(file, text).unwrap();
    }
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
        .into_iter()
        .flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] })
        .collect()
}

/// A kubeadm node that has every kind of file, or a distribution's settings alone.
fn any_node(rng: &mut Rng) -> Node {
    if one_in(rng, 3) {
        let layouts = ["aks", "eks", "gke", "k3s", "openshift", "rke2"];
        return Node::copy_of(&data(&format!("configs/{}", any_of(rng, &layouts))));
    }
    let (node, release) = (Node::healthy(), &Release::all()[0]);
    for (path, text) in release.json("node.json").as_object().unwrap() {
        if path.starts_with("sys/") || path.starts_with("proc/sys/") {
            node.put(path, text.as_str().unwrap());
        }
    }
    node.put("run/cpuherd/state.json", &release.text("state.json"));
    node.put(&format!("{PINNED}/cpu.stat"), "nr_throttled 0").put("proc/swaps", "Filename");
    node.process(1, "systemd").put("proc/1/cgroup", "0::/init.scope").process(8, "/koordlet");
    node.process(7, "/usr/bin/kubelet --config=/var/lib/kubelet/config.yaml ");
    node
}

#[test]
fn no_token_reaches_a_snapshot_and_its_findings_are_the_nodes() {
    let seeds = std::env::var("SECRET_SEEDS").map_or(150, |count| count.parse().unwrap());
    let failed: Vec<_> = (0..seeds).filter(|&seed| catch_unwind(|| plant(seed)).is_err()).collect();
    assert_eq!(failed, [0; 0]);
}

fn plant(seed: u64) {
    let mut planter = Planter { rng: Rng::with_seed(seed), tokens: Vec::new() };
    let (node, scratch) = (any_node(&mut planter.rng), Node::empty());
    let all = files(&node.path(""));
    // Over the seeds each file has its turn, with the rest of the node still readable.
    for file in all.iter().skip(usize::try_from(seed).unwrap() % 20).step_by(20) {
        planter.damage(file);
    }
    for &place in PLACES {
        if one_in(&mut planter.rng, 4) {
            planter.add(&node, place);
        }
    }
    let root = node.path("").to_str().unwrap().to_owned();
    let archive = snapshot_of(&root, &scratch);
    let content = Command::new("gzip").args(["-dc", &archive]).output().unwrap().stdout;
    let content = String::from_utf8_lossy(&content);
    assert!(content.contains("cpuherd-kubelet.json"), "seed {seed}");
    for token in &planter.tokens {
        let line = content.split(['\n', '\0']).find(|line| line.contains(&token[..12]));
        assert_eq!(line, None, "seed {seed}: {token} in {:?}", holders(&node, token));
    }
    let [live, saved] =
        [&root, &archive].map(|root| cpuherd(&["doctor", "-ojson", "--root", root], ""));
    let difference = saved.stdout.lines().zip(live.stdout.lines()).find(|(a, b)| a != b);
    assert_eq!(
        (saved.status, difference),
        (live.status, None),
        "seed {seed}: {}{}",
        live.stderr,
        saved.stderr
    );
}

fn holders(node: &Node, token: &str) -> Vec<(PathBuf, String)> {
    let texts = files(&node.path(""))
        .into_iter()
        .map(|file| (file.clone(), fs::read_to_string(file).unwrap()));
    texts.filter(|(_, text)| text.contains(token)).collect()
}
