//! The calls to the driver, NVRTC and cuBLAS.
//!
//! All work of a GPU goes to one stream, so it is done in order.

#![expect(unsafe_code, reason = "CUDA's libraries take raw addresses")]

use std::ffi::{CString, c_void};
use std::ops::Range;
use std::sync::Arc;

use cudarc::cublas::sys::{cublasComputeType_t, cublasGemmAlgo_t, cublasMath_t, cublasOperation_t, cudaDataType};
use cudarc::cublas::{self, CudaBlas};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUresult, CUstreamCaptureMode};
use cudarc::driver::{
    self, CudaContext, CudaFunction, CudaGraph, CudaStream, DriverError, LaunchConfig, PushKernelArg,
};
use cudarc::nvrtc::{self, Ptx};
use rayon::prelude::*;
use shardwright_graph::ElementType;

use super::gemm::{Gemm, Matrix};
use super::routine::{Kernels, Place, Stage};
use super::{CudaError, Lowered};

/// What cuBLAS's manual recommends for Hopper. Without a workspace of its own, it allocates within each graph.
const WORKSPACE_BYTES: u64 = 32 << 20;
/// Fewer kernels are not worth another start of NVRTC.
const FEWEST_KERNELS: usize = 8;

/// A GPU with a program's kernels.
pub(super) struct Gpu {
    pub stream: Arc<CudaStream>,
    functions: Vec<CudaFunction>,
    /// A handle, and its workspace.
    blas: Option<(CudaBlas, Allocation)>,
}

/// Memory on the GPU of a stream.
struct Allocation {
    stream: Arc<CudaStream>,
    base: u64,
}

/// Calls on a stream, which can be repeated with one.
pub(super) struct Recording(CudaGraph);

// SAFETY: a graph may be used from any thread, one at a time.
unsafe impl Send for Recording {}

/// A device of the mesh: one allocation on a GPU. Its addresses count from the start of that.
pub(super) struct Device {
    pub gpu: Arc<Gpu>,
    memory: Allocation,
    bytes: u64,
    /// Its position and its id.
    identity: [i32; 2],
}

impl From<DriverError> for CudaError {
    fn from(error: DriverError) -> Self {
        if error.0 == CUresult::CUDA_ERROR_NO_DEVICE {
            Self::NoGpu
        } else {
            Self::Call("NVIDIA's driver", format!("{:?}", error.0))
        }
    }
}

impl From<cublas::result::CublasError> for CudaError {
    fn from(error: cublas::result::CublasError) -> Self {
        Self::Call("cuBLAS", format!("{:?}", error.0))
    }
}

impl From<nvrtc::result::NvrtcError> for CudaError {
    fn from(error: nvrtc::result::NvrtcError) -> Self {
        Self::Call("NVRTC", format!("{:?}", error.0))
    }
}

/// The number of this machine's GPUs, which is at least one.
pub(super) fn count_gpus() -> Result<usize, CudaError> {
    // SAFETY: this only loads NVIDIA's library.
    if !unsafe { driver::sys::is_culib_present() } {
        return Err(CudaError::NoDriver);
    }
    usize::try_from(CudaContext::device_count()?).ok().filter(|&count| count > 0).ok_or(CudaError::NoGpu)
}

/// The first `count` GPUs, with the kernels of `lowered`.
pub(super) fn load(lowered: &Lowered, count: usize) -> Result<Vec<Arc<Gpu>>, CudaError> {
    let has_products = lowered.products() > 0;
    // SAFETY: these only load NVIDIA's libraries.
    if !unsafe { nvrtc::sys::is_culib_present() } {
        return Err(CudaError::NoLibrary("NVRTC (libnvrtc.so.13 or .12)"));
    } else if has_products && !unsafe { cublas::sys::is_culib_present() } {
        return Err(CudaError::NoLibrary("cuBLAS (libcublas.so.13 or .12)"));
    }
    // Kernel `n` is in piece `n % pieces`.
    let kernels = lowered.kernels.count();
    let (pieces, mut compiled) =
        (kernels.div_ceil(FEWEST_KERNELS).min(rayon::current_num_threads()), (None, Vec::new()));
    let open = |ordinal| {
        let context = CudaContext::new(ordinal)?;
        // The default stream cannot be recorded.
        let (capability, stream) = (context.compute_capability()?, context.new_stream()?);
        if compiled.0 != Some(capability) {
            let piece = |first| compile(&lowered.kernels.source((first..kernels).step_by(pieces)), capability);
            compiled = (Some(capability), (0..pieces).into_par_iter().map(piece).collect::<Result<_, _>>()?);
        }
        let modules = compiled.1.iter().map(|cubin| context.load_module(Ptx::from_binary(cubin.clone())));
        let modules: Vec<_> = modules.collect::<Result<_, _>>()?;
        let functions = (0..kernels).map(|number| modules[number % pieces].load_function(&Kernels::name(number)));
        let blas = has_products.then(|| open_blas(&stream)).transpose()?;
        Ok(Arc::new(Gpu { stream, functions: functions.collect::<Result<_, _>>()?, blas }))
    };
    (0..count).map(open).collect()
}

fn open_blas(stream: &Arc<CudaStream>) -> Result<(CudaBlas, Allocation), CudaError> {
    let (blas, workspace) = (CudaBlas::new(stream.clone())?, Allocation::new(stream, WORKSPACE_BYTES)?);
    // By default, the parts of a split sum may be added in the result's narrow type.
    let mode = cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    // SAFETY: the workspace has that size, and outlives the handle.
    unsafe {
        cublas::sys::cublasSetMathMode(*blas.handle(), mode).result()?;
        cublas::sys::cublasSetWorkspace_v2(*blas.handle(), workspace.base as _, WORKSPACE_BYTES as usize).result()?;
    }
    Ok((blas, workspace))
}

/// Machine code for GPUs of a compute capability. Unlike PTX, it also loads where the driver is older than NVRTC.
fn compile(source: &str, (major, minor): (i32, i32)) -> Result<Vec<u8>, CudaError> {
    let source = CString::new(source).map_err(|error| CudaError::Compile(error.to_string()))?;
    // A product and a sum that the program rounds apart must not become one instruction.
    let options = [&format!("--gpu-architecture=sm_{major}{minor}"), "--fmad=false", "--disable-warnings"];
    let program = nvrtc::result::create_program(&source, None)?;
    // SAFETY: the program is destroyed last, and the buffer has the size that NVRTC asks for.
    unsafe {
        let build = || {
            if nvrtc::result::compile_program(program, &options).is_err() {
                let log: Vec<_> = nvrtc::result::get_program_log(program)?.iter().map(|&c| c as u8).collect();
                return Err(CudaError::Compile(String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).into()));
            }
            let mut size = 0;
            nvrtc::sys::nvrtcGetCUBINSize(program, &mut size).result()?;
            let mut cubin = vec![0_u8; size];
            nvrtc::sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result()?;
            Ok(cubin)
        };
        let cubin = build();
        nvrtc::result::destroy_program(program)?;
        cubin
    }
}

impl Gpu {
    /// Waits for all earlier work.
    pub fn wait(&self) -> Result<(), CudaError> {
        Ok(self.stream.synchronize()?)
    }

    /// Records what `queue` puts on the stream, which is not run. It must not wait.
    pub fn record<E>(&self, queue: impl FnOnce() -> Result<(), E>) -> Result<Result<Option<Recording>, E>, CudaError> {
        self.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        let (queued, graph) = (queue(), self.stream.end_capture(CUgraphInstantiate_flags(0)));
        Ok(if let Err(error) = queued { Err(error) } else { Ok(graph?.map(Recording)) })
    }
}

impl Recording {
    pub fn start(&self) -> Result<(), CudaError> {
        Ok(self.0.launch()?)
    }
}

impl Allocation {
    fn new(stream: &Arc<CudaStream>, bytes: u64) -> Result<Self, DriverError> {
        stream.context().bind_to_thread()?;
        // SAFETY: each buffer is written before it is read.
        Ok(Self { stream: stream.clone(), base: unsafe { driver::result::malloc_sync(bytes.max(1) as usize) }? })
    }
}

impl Device {
    pub fn new(gpu: Arc<Gpu>, bytes: u64, [position, id]: [usize; 2]) -> Result<Self, CudaError> {
        let memory = Allocation::new(&gpu.stream, bytes).map_err(|error| match error.0 {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                CudaError::OutOfMemory { gpu: gpu.stream.context().ordinal(), device: position, bytes }
            }
            _ => error.into(),
        })?;
        Ok(Self { gpu, memory, bytes, identity: [position as i32, id as i32] })
    }

    /// Makes its GPU the current one, and gives the address there of some of its bytes.
    pub fn pointer(&self, bytes: Range<u64>) -> Result<u64, CudaError> {
        assert!(bytes.end <= self.bytes, "the schedule keeps buffers within the device's memory");
        self.gpu.stream.context().bind_to_thread()?;
        Ok(self.memory.base + bytes.start)
    }

    pub fn write(&self, address: u64, data: &[u8]) -> Result<(), CudaError> {
        let to = self.pointer(address..address + data.len() as u64)?;
        if !data.is_empty() {
            // SAFETY: the bytes are this device's, and `data` is kept until the copy is done.
            unsafe { driver::result::memcpy_htod_async(to, data, self.gpu.stream.cu_stream()) }?;
        }
        self.gpu.wait()
    }

    /// Waits for all earlier work.
    pub fn read(&self, address: u64, bytes: u64) -> Result<Vec<u8>, CudaError> {
        let (from, mut data) = (self.pointer(address..address + bytes)?, vec![0; bytes as usize]);
        if bytes > 0 {
            // SAFETY: as for a write.
            unsafe { driver::result::memcpy_dtoh_async(&mut data, from, self.gpu.stream.cu_stream()) }?;
        }
        self.gpu.wait().map(|()| data)
    }

    pub fn clear(&self, address: u64, bytes: u64) -> Result<(), CudaError> {
        let to = self.pointer(address..address + bytes)?;
        if bytes > 0 {
            // SAFETY: the bytes are this device's.
            unsafe { driver::result::memset_d8_async(to, 0, bytes as usize, self.gpu.stream.cu_stream()) }?;
        }
        Ok(())
    }

    /// Copies from a device on the same GPU.
    pub fn copy(&self, to: u64, (source, from): (&Self, u64), bytes: u64) -> Result<(), CudaError> {
        let (from, to) = (source.pointer(from..from + bytes)?, self.pointer(to..to + bytes)?);
        if bytes > 0 && from != to {
            // SAFETY: both ranges are allocated, and distinct buffers do not overlap.
            unsafe { driver::result::memcpy_dtod_async(to, from, bytes as usize, self.gpu.stream.cu_stream()) }?;
        }
        Ok(())
    }

    /// Starts a stage of a routine whose arguments have these `addresses`.
    pub fn run(&self, stage: &Stage, addresses: &[u64]) -> Result<(), CudaError> {
        let address = |place: Place| addresses[place.argument] + place.offset;
        let pointer = |place: Place| self.pointer(address(place)..address(place));
        match *stage {
            Stage::Copy { from, to, bytes } => self.copy(address(to), (self, address(from)), bytes),
            Stage::Gemm(ref gemm) => {
                let [first, second] = gemm.factors.map(|matrix| pointer(matrix.place));
                self.multiply(gemm, [first?, second?, pointer(gemm.result)?])
            }
            Stage::Kernel { number, blocks, threads, ref buffers } => {
                let pointers: Vec<_> = buffers.iter().map(|&place| pointer(place)).collect::<Result<_, _>>()?;
                let mut launch = self.gpu.stream.launch_builder(&self.gpu.functions[number]);
                pointers.iter().for_each(|pointer| _ = launch.arg(pointer));
                self.identity.iter().for_each(|number| _ = launch.arg(number));
                let config = LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (threads, 1, 1), shared_mem_bytes: 0 };
                // SAFETY: the kernel was generated for these arguments and this grid. Its indices are within the
                // shapes of its buffers, and it clamps those that depend on data.
                unsafe { launch.launch(config) }?;
                Ok(())
            }
        }
    }

    fn multiply(&self, gemm: &Gemm, [first, second, result]: [u64; 3]) -> Result<(), CudaError> {
        let (blas, _) = self.gpu.blas.as_ref().expect("a program with products has a handle");
        let [input, output] = gemm.elements.map(|element| match element {
            ElementType::BF16 => cudaDataType::CUDA_R_16BF,
            ElementType::F16 => cudaDataType::CUDA_R_16F,
            ElementType::F32 => cudaDataType::CUDA_R_32F,
            _ => cudaDataType::CUDA_R_64F,
        });
        let (singles, doubles) = ([1_f32, 0.0], [1_f64, 0.0]);
        let (compute, [one, zero]): (_, [*const c_void; 2]) = if gemm.elements[0] == ElementType::F64 {
            (cublasComputeType_t::CUBLAS_COMPUTE_64F, doubles.each_ref().map(|x| std::ptr::from_ref(x).cast()))
        } else {
            (cublasComputeType_t::CUBLAS_COMPUTE_32F, singles.each_ref().map(|x| std::ptr::from_ref(x).cast()))
        };
        let operation =
            |it: Matrix| if it.is_transposed { cublasOperation_t::CUBLAS_OP_T } else { cublasOperation_t::CUBLAS_OP_N };
        let [a, b] = gemm.factors;
        // SAFETY: the sizes and strides are those of the tensors at these addresses, and the two scalars have the
        // type of the computation.
        Ok(unsafe {
            cublas::result::gemm_strided_batched_ex(
                *blas.handle(),
                operation(a),
                operation(b),
                gemm.rows,
                gemm.columns,
                gemm.depth,
                one,
                first as _,
                input,
                a.leading,
                a.batch_stride,
                second as _,
                input,
                b.leading,
                b.batch_stride,
                zero,
                result as _,
                output,
                gemm.rows,
                i64::from(gemm.rows) * i64::from(gemm.columns),
                gemm.batch,
                compute,
                cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        }?)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // After a fault the GPU refuses every call, and the process's end frees its memory.
        if self.stream.synchronize().is_ok() {
            // SAFETY: no work is left that uses the memory.
            _ = unsafe { driver::result::free_sync(self.base) };
        }
    }
}
