//! Every decision that cpuherd makes, as pure functions over the model. No I/O.

mod allocatable;
mod explanation;
mod limits;
mod native;
mod pinning;
mod placement;

pub use allocatable::{Allocatable, Budget};
pub use explanation::{Explanation, NodeRoom, Request, Rule};
pub use limits::{ContainerLimits, Quota};
pub use native::Native;
pub use pinning::{Pinning, exclusive_cpus};
pub use placement::{Admission, Grant, Grants, Placement, Reason, Refusal};
