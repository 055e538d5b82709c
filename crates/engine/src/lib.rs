//! Every decision that cpuherd makes, as pure functions over the model. No I/O.

mod allocatable;
mod limits;
mod placement;

pub use allocatable::{Allocatable, Budget};
pub use limits::{ContainerLimits, Quota};
pub use placement::{Admission, Grant, Grants, Placement, Reason, Refusal};
