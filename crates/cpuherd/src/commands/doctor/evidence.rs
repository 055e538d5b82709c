//! What `doctor` and `repair` read, as the command line directs.

use cpuherd_doctor::{Log, Node};
use cpuherd_host::{Given, Root};
use cpuherd_input::LARGEST_SETTINGS;
use cpuherd_kubelet::configuration::{self, Configuration};

use crate::cli::Common;
use crate::load;

/// Where the node's files are. `None` when `--topology` alone stands in for this host.
pub fn root(common: &Common) -> anyhow::Result<Option<Root>> {
    (common.root.is_some() || common.topology.is_none()).then(|| load::root(common)).transpose()
}

/// The node, with `given` in place of what would be looked for.
pub fn node(common: &Common, root: Option<&Root>, given: Given) -> anyhow::Result<Node> {
    let machine = match root.filter(|_| common.topology.is_none()).map(cpuherd_host::read_machine) {
        Some(Err(error)) if error.is_absent() => None,
        Some(machine) => Some(machine?),
        None => common.topology.is_some().then(|| load::machine(common)).transpose()?,
    };
    let Some(root) = root else {
        let Given { configuration, version, log, .. } = given;
        let version = version.or(log.as_ref().and_then(Log::version));
        return Ok(Node { machine, configuration, version, log, ..Node::default() });
    };
    let state_dir = common.state_dir.as_deref();
    Ok(cpuherd_host::gather(root, Given { machine, state_dir, ..given }))
}

/// The settings that the kubelet would start with.
pub fn configuration(
    common: &Common,
    root: Option<&Root>,
) -> anyhow::Result<Option<Configuration>> {
    let found = root.and_then(|root| configuration::discover(root));
    let Some(path) = &common.config else { return Ok(found) };
    let is_its_own = |found: &Configuration| {
        let own = found
            .flag("config")
            .zip(root)
            .and_then(|(own, root)| root.resolve(own).ok()?.canonicalize().ok());
        own.is_some() && own == path.canonicalize().ok()
    };
    // Naming the node's own file must not hide the flags and drop-ins that override it.
    if found.as_ref().is_some_and(is_its_own) {
        return Ok(found);
    }
    let alone = configuration::from_file(&load::name(path), &load::bytes(path, LARGEST_SETTINGS)?)?;
    Ok(Some(in_place_of(alone, found)))
}

/// A file says nothing of where the kubelet keeps its state, or of how it is run.
pub(super) fn in_place_of(file: Configuration, found: Option<Configuration>) -> Configuration {
    match found {
        Some(Configuration { root_dir, unit, program, distribution, .. }) => {
            Configuration { root_dir, unit, program, distribution, ..file }
        }
        None => file,
    }
}
