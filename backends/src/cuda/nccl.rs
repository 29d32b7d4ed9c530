//! The calls to NCCL, for devices that each have a GPU.
//!
//! cudarc looks only for `libnccl.so`, which neither NCCL's wheel nor its runtime package has.

#![expect(unsafe_code, reason = "NCCL takes raw addresses")]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::CUstream;
use libloading::Library;
use shardwright_graph::{CollectiveKind, ElementType};

use super::CudaError;
use super::exchange::{Leg, Message};
use super::gpu::Device;
use super::routine::bytes;

/// `ncclUint8`.
const BYTES: c_int = 1;
/// `ncclSum`.
const SUM: c_int = 0;

type Handle = *mut c_void;
/// From, to, count, type and op.
type Reduction = unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Handle, CUstream) -> c_int;
/// Address, count, type and peer.
type Transfer = unsafe extern "C" fn(u64, usize, c_int, c_int, Handle, CUstream) -> c_int;

/// The functions of `nccl.h` that are used.
pub(super) struct Nccl {
    init_all: unsafe extern "C" fn(*mut Handle, c_int, *const c_int) -> c_int,
    abort: unsafe extern "C" fn(Handle) -> c_int,
    group_start: extern "C" fn() -> c_int,
    group_end: extern "C" fn() -> c_int,
    all_reduce: Reduction,
    reduce_scatter: Reduction,
    all_gather: unsafe extern "C" fn(u64, u64, usize, c_int, Handle, CUstream) -> c_int,
    send: Transfer,
    receive: Transfer,
    describe: extern "C" fn(c_int) -> *const c_char,
    _library: Library,
}

/// The communicators of one group of devices, by rank.
pub(super) struct Communicators {
    nccl: &'static Nccl,
    handles: Vec<Handle>,
}

// SAFETY: a communicator may be used from any thread, one at a time.
unsafe impl Send for Communicators {}

/// The `ncclDataType_t` as which NCCL adds `element`s.
pub(super) fn data_type(element: ElementType) -> Option<c_int> {
    Some(match element {
        ElementType::I32 => 2,
        ElementType::I64 => 4,
        ElementType::F16 => 6,
        ElementType::F32 => 7,
        ElementType::F64 => 8,
        ElementType::BF16 => 9,
        _ => return None,
    })
}

impl Nccl {
    /// The library, which is loaded once and stays.
    pub fn get() -> Result<&'static Self, CudaError> {
        static NCCL: OnceLock<Option<Nccl>> = OnceLock::new();
        NCCL.get_or_init(|| Self::load().ok()).as_ref().ok_or(CudaError::NoLibrary("NCCL (libnccl.so.2)"))
    }

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: this is NVIDIA's library, and the fields have the types of these functions.
        unsafe {
            let library = Library::new("libnccl.so.2")?;
            Ok(Self {
                init_all: *library.get("ncclCommInitAll")?,
                abort: *library.get("ncclCommAbort")?,
                group_start: *library.get("ncclGroupStart")?,
                group_end: *library.get("ncclGroupEnd")?,
                all_reduce: *library.get("ncclAllReduce")?,
                reduce_scatter: *library.get("ncclReduceScatter")?,
                all_gather: *library.get("ncclAllGather")?,
                send: *library.get("ncclSend")?,
                receive: *library.get("ncclRecv")?,
                describe: *library.get("ncclGetErrorString")?,
                _library: library,
            })
        }
    }

    fn check(&self, status: c_int) -> Result<(), CudaError> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NCCL has a static string for any status.
        Err(CudaError::Call("NCCL", unsafe { CStr::from_ptr((self.describe)(status)) }.to_string_lossy().into()))
    }
}

impl Communicators {
    pub fn new(members: &[&Device]) -> Result<Self, CudaError> {
        let gpus: Vec<_> = members.iter().map(|member| member.gpu.stream.context().ordinal() as c_int).collect();
        let (nccl, mut handles) = (Nccl::get()?, vec![std::ptr::null_mut(); gpus.len()]);
        // SAFETY: both lists have the given length.
        nccl.check(unsafe { (nccl.init_all)(handles.as_mut_ptr(), gpus.len() as c_int, gpus.as_ptr()) })?;
        Ok(Self { nccl, handles })
    }

    /// Starts the messages of `leg`, from and to these addresses of every member. A plain sum arrives added up.
    pub fn exchange(&self, members: &[&Device], leg: &Leg, addresses: [u64; 2]) -> Result<(), CudaError> {
        // One thread drives all the GPUs, so their calls must start together.
        self.nccl.check((self.nccl.group_start)())?;
        let queued = self.queue(members, leg, addresses);
        self.nccl.check((self.nccl.group_end)())?;
        queued
    }

    fn queue(&self, members: &[&Device], leg: &Leg, [from, to]: [u64; 2]) -> Result<(), CudaError> {
        let Self { nccl, handles } = self;
        let (size, count) = (bytes(leg.message), leg.message.elements());
        let pointer = |rank: usize, address: u64, messages: usize| {
            members[rank].pointer(address..address + size * messages as u64)
        };
        let stream = |rank: usize| members[rank].gpu.stream.cu_stream();
        let sum = data_type(leg.message.element()).filter(|_| leg.is_plain_sum());
        if sum.is_some() || matches!(leg.kind, CollectiveKind::AllGather(_)) {
            for (rank, &handle) in handles.iter().enumerate() {
                let ends =
                    |sent, received| Ok::<_, CudaError>((pointer(rank, from, sent)?, pointer(rank, to, received)?));
                // SAFETY: `pointer` has checked that the member has that many messages at each address.
                nccl.check(match (leg.kind, sum) {
                    (CollectiveKind::AllReduce(_), Some(ty)) => {
                        let (from, to) = ends(1, 1)?;
                        unsafe { (nccl.all_reduce)(from, to, count, ty, SUM, handle, stream(rank)) }
                    }
                    (_, Some(ty)) => {
                        let (from, to) = ends(leg.members, 1)?;
                        unsafe { (nccl.reduce_scatter)(from, to, count, ty, SUM, handle, stream(rank)) }
                    }
                    (_, None) => {
                        let (from, to) = ends(1, leg.members)?;
                        unsafe { (nccl.all_gather)(from, to, size as usize, BYTES, handle, stream(rank)) }
                    }
                })?;
            }
            return Ok(());
        }
        for Message { ranks: [sender, receiver], offsets } in leg.messages() {
            let (from, to) = (pointer(sender, from + offsets[0], 1)?, pointer(receiver, to + offsets[1], 1)?);
            for (call, address, rank, peer) in
                [(nccl.send, from, sender, receiver), (nccl.receive, to, receiver, sender)]
            {
                // SAFETY: `pointer` has checked both ranges.
                nccl.check(unsafe { call(address, size as usize, BYTES, peer as c_int, handles[rank], stream(rank)) })?;
            }
        }
        Ok(())
    }
}

impl Drop for Communicators {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handles after this.
        self.handles.iter().for_each(|&handle| _ = unsafe { (self.nccl.abort)(handle) });
    }
}
