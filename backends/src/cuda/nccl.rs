//! The calls to NCCL, for devices that each have a GPU.

#![expect(unsafe_code, reason = "NCCL takes raw addresses")]

use std::ffi::c_void;

use cudarc::nccl::result::{self, NcclError};
use cudarc::nccl::sys::{self, ncclDataType_t, ncclRedOp_t};
use shardwright_graph::{CollectiveKind, ElementType};

use super::CudaError;
use super::exchange::{Leg, Message};
use super::gpu::Device;
use super::routine::bytes;

/// The communicators of one group of devices, by rank.
pub(super) struct Communicators(Vec<sys::ncclComm_t>);

// SAFETY: a communicator may be used from any thread, one at a time.
unsafe impl Send for Communicators {}

impl From<NcclError> for CudaError {
    fn from(error: NcclError) -> Self {
        Self::Call("NCCL", format!("{:?}", error.0))
    }
}

pub(super) fn check_present() -> Result<(), CudaError> {
    // SAFETY: this only loads NVIDIA's library.
    if unsafe { sys::is_culib_present() } { Ok(()) } else { Err(CudaError::NoLibrary("NCCL (libnccl.so)")) }
}

/// The type as which NCCL adds `element`s.
pub(super) fn data_type(element: ElementType) -> Option<ncclDataType_t> {
    Some(match element {
        ElementType::I32 => ncclDataType_t::ncclInt32,
        ElementType::I64 => ncclDataType_t::ncclInt64,
        ElementType::BF16 => ncclDataType_t::ncclBfloat16,
        ElementType::F16 => ncclDataType_t::ncclFloat16,
        ElementType::F32 => ncclDataType_t::ncclFloat32,
        ElementType::F64 => ncclDataType_t::ncclFloat64,
        _ => return None,
    })
}

impl Communicators {
    pub fn new(members: &[&Device]) -> Result<Self, CudaError> {
        let gpus: Vec<_> = members.iter().map(|member| member.gpu.stream.context().ordinal() as i32).collect();
        let mut handles = vec![std::ptr::null_mut(); gpus.len()];
        // SAFETY: both lists have the given length.
        unsafe { result::comm_init_all(handles.as_mut_ptr(), gpus.len() as i32, gpus.as_ptr()) }?;
        Ok(Self(handles))
    }

    /// Starts the messages of `leg`, from and to these addresses of every member. A plain sum arrives added up.
    pub fn exchange(&self, members: &[&Device], leg: &Leg, addresses: [u64; 2]) -> Result<(), CudaError> {
        // One thread drives all the GPUs, so their calls must start together.
        result::group_start()?;
        let queued = self.queue(members, leg, addresses);
        result::group_end()?;
        queued
    }

    fn queue(&self, members: &[&Device], leg: &Leg, [from, to]: [u64; 2]) -> Result<(), CudaError> {
        const BYTES: ncclDataType_t = ncclDataType_t::ncclUint8;
        const SUM: ncclRedOp_t = ncclRedOp_t::ncclSum;
        let (size, count) = (bytes(leg.message), leg.message.elements());
        let pointer = |rank: usize, address: u64, messages: usize| {
            members[rank].pointer(address..address + size * messages as u64).map(|it| it as *mut c_void)
        };
        let stream = |rank: usize| members[rank].gpu.stream.cu_stream().cast();
        let sum = data_type(leg.message.element()).filter(|_| leg.is_plain_sum());
        if sum.is_some() || matches!(leg.kind, CollectiveKind::AllGather(_)) {
            for (rank, &handle) in self.0.iter().enumerate() {
                let ends =
                    |sent, received| Ok::<_, CudaError>((pointer(rank, from, sent)?, pointer(rank, to, received)?));
                // SAFETY: `pointer` has checked that the member has that many messages at each address.
                match (leg.kind, sum) {
                    (CollectiveKind::AllReduce(_), Some(ty)) => {
                        let (from, to) = ends(1, 1)?;
                        unsafe { result::all_reduce(from, to, count, ty, SUM, handle, stream(rank)) }
                    }
                    (_, Some(ty)) => {
                        let (from, to) = ends(leg.members, 1)?;
                        unsafe { result::reduce_scatter(from, to, count, ty, SUM, handle, stream(rank)) }
                    }
                    (_, None) => {
                        let (from, to) = ends(1, leg.members)?;
                        unsafe { result::all_gather(from, to, size as usize, BYTES, handle, stream(rank)) }
                    }
                }?;
            }
            return Ok(());
        }
        for Message { ranks: [sender, receiver], offsets } in leg.messages() {
            let (from, to) = (pointer(sender, from + offsets[0], 1)?, pointer(receiver, to + offsets[1], 1)?);
            // SAFETY: `pointer` has checked both ranges.
            unsafe {
                result::send(from, size as usize, BYTES, receiver as i32, self.0[sender], stream(sender))?;
                result::recv(to, size as usize, BYTES, sender as i32, self.0[receiver], stream(receiver))?;
            }
        }
        Ok(())
    }
}

impl Drop for Communicators {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handles after this.
        self.0.iter().for_each(|&handle| _ = unsafe { result::comm_abort(handle) });
    }
}
