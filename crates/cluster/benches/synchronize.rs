//! Times `Synchronize` with 1,000 containers, and fails if it takes a tenth of the time-out.

use std::error::Error;
use std::os::unix::net::UnixListener;
use std::thread;
use std::time::{Duration, Instant};

use cpuherd_cluster::nri;
use cpuherd_fixtures::nri::{Runtime, container, pod, resources};

const TIMEOUT: Duration = Duration::from_secs(2);
const RUNS: usize = 9;

fn main() -> Result<(), Box<dyn Error>> {
    let asked = resources(2000, 1 << 30, "");
    let pods: Vec<_> = (0..500).map(|n| pod(&n.to_string(), "/kubepods/pod", &asked)).collect();
    let containers: Vec<_> = (0..1000)
        .map(|n| container(&format!("{n:064}"), &(n / 2).to_string(), "app", &asked))
        .collect();
    let folder = tempfile::tempdir()?;
    let socket = folder.path().join("nri.sock");
    let listener = UnixListener::bind(&socket)?;
    let mut times = Vec::new();
    for _ in 0..RUNS {
        let socket = socket.clone();
        let plugin = thread::spawn(move || nri::resync(&socket, |_| Vec::new()));
        let mut runtime = Runtime::accept(&listener);
        runtime.configure();
        let began = Instant::now();
        runtime.synchronize(&pods, &containers, 600);
        times.push(began.elapsed());
        runtime.finish();
        let runtime_state = plugin.join().map_err(|_| "the plugin panicked")??;
        assert_eq!(runtime_state.containers.len(), containers.len());
    }
    times.sort();
    let (median, bytes) = (times[RUNS / 2], pods.iter().chain(&containers).map(|one| one.0.len()));
    let ratio = median.div_duration_f64(TIMEOUT);
    println!("{} bytes in {median:.1?}: {ratio:.4} of the time-out", bytes.sum::<usize>());
    if ratio > 0.1 { Err("that is over a tenth".into()) } else { Ok(()) }
}
