//! The memory of the devices: what each address of a program stands for.
//!
//! Arguments and results are tensors, so that neither is copied, and constants are shared. All else is one arena for
//! each device.

use rustc_hash::FxHashMap;
use shardwright_graph::eval::{EvalError, PerDevice, Tensor, check_memory};
use shardwright_graph::{Donation, ElementType, Type};
use shardwright_simulator::{HOST_ADDRESSES, Program};

use super::context::Pointer;
use crate::launches::ALIGNMENT;

pub struct Memory {
    /// The number of the tensor at each address that is not the arena's.
    tensors: FxHashMap<u64, usize>,
    /// For each argument, whether the program may write to it.
    writable: Vec<bool>,
    constants: Vec<Tensor>,
    /// The types of the results that have a tensor to themselves, and then of the arena.
    kept: Vec<Type>,
    /// The tensor that each result is.
    results: Vec<(usize, Type)>,
    /// The addresses at which the arena starts, and at which the host's memory does within it.
    arena: [u64; 2],
    /// For each device, its arguments, the constants, and the tensors that are kept from step to step.
    devices: PerDevice,
    pointers: Vec<Vec<Pointer>>,
}

impl Memory {
    /// Nothing but the constants is allocated before the first step.
    pub fn new(program: &Program, donations: &[Donation], results: &[Type]) -> Result<Self, EvalError> {
        let fixed = program.arguments.iter().copied().chain(program.constants.iter().map(|it| it.0));
        let mut tensors: FxHashMap<_, _> = fixed.zip(0..).collect();
        let constant =
            |(_, ty, literal): &(u64, Type, _)| check_memory(*ty).and_then(|()| Tensor::from_literal(literal, *ty));
        let constants = program.constants.iter().map(constant).collect::<Result<_, _>>()?;
        let mut kept = Vec::new();
        let result = |(&address, &ty): (&u64, &Type)| {
            let next = tensors.len();
            let tensor = *tensors.entry(address).or_insert(next);
            kept.extend((tensor == next).then_some(ty));
            (tensor, ty)
        };
        let results = program.results.iter().zip(results).map(result).collect();
        let arena = [program.arena_start, program.memory_bytes];
        let bytes = (arena[1] - arena[0]).saturating_add(program.host_bytes).saturating_add(ALIGNMENT);
        kept.push(Type::new(&[bytes as usize], ElementType::UI8));
        let writable = donations.iter().map(|&donation| donation != Donation::Kept).collect();
        Ok(Self { tensors, writable, constants, kept, results, arena, devices: Vec::new(), pointers: Vec::new() })
    }

    /// Gets ready for a step on the `arguments` of each device. A tensor to be written is copied if another holds it.
    pub fn load(&mut self, arguments: PerDevice) -> Result<(), EvalError> {
        let (given, shared) = (self.writable.len(), self.writable.len() + self.constants.len());
        while self.devices.len() < arguments.len() {
            let kept = self.kept.iter().map(|&ty| check_memory(ty).map(|()| Tensor::zeros(ty)));
            let own = self.constants.iter().cloned().map(Ok).chain(kept).collect::<Result<_, _>>()?;
            self.devices.push(own);
        }
        self.pointers.clear();
        for (tensors, arguments) in self.devices.iter_mut().zip(arguments) {
            tensors.splice(..tensors.len() - self.constants.len() - self.kept.len(), arguments);
            let pointer = |(at, tensor): (usize, &mut Tensor)| match at >= shared || at < given && self.writable[at] {
                true => Pointer::writing(tensor),
                false => Pointer::reading(tensor),
            };
            let mut pointers: Vec<_> = tensors.iter_mut().enumerate().map(pointer).collect();
            let Pointer(arena) = pointers.last_mut().expect("the arena is last");
            *arena = arena.wrapping_add(arena.addr().wrapping_neg() % ALIGNMENT as usize);
            self.pointers.push(pointers);
        }
        Ok(())
    }

    /// Where an address of the program is on a device.
    pub fn pointer(&self, device: usize, address: u64) -> Pointer {
        let pointers = &self.pointers[device];
        let offset = match self.tensors.get(&address) {
            Some(&tensor) => return pointers[tensor],
            None if address >= HOST_ADDRESSES => address - HOST_ADDRESSES + self.arena[1] - self.arena[0],
            None => address - self.arena[0],
        };
        Pointer(pointers[pointers.len() - 1].0.wrapping_add(offset as usize))
    }

    /// A copy of the buffer at `address`, which has the type `ty`.
    pub fn read(&self, device: usize, address: u64, ty: Type) -> Tensor {
        let mut tensor = Tensor::zeros(ty);
        let bytes = tensor.as_mut_slice::<u8>();
        // SAFETY: The planner gave the buffer room for its type.
        unsafe { self.pointer(device, address).0.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
        tensor
    }

    /// Writes to an output of a launch, which has the type of `tensor`.
    pub fn write(&mut self, device: usize, address: u64, tensor: &Tensor) {
        let bytes = tensor.bytes();
        // SAFETY: As above, and the planner lets launches write only to tensors that `load` made writable.
        unsafe { self.pointer(device, address).0.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    /// The results of each device after a step. No pointer is valid until the next [`load`](Self::load).
    pub fn results(&mut self) -> Result<PerDevice, EvalError> {
        self.pointers.clear();
        let own = |tensors: &Vec<Tensor>| {
            let result = |&(at, ty): &(usize, Type)| match tensors[at].ty() == ty {
                true => Ok(tensors[at].clone()),
                // A donated argument of another type.
                false => Tensor::from_bytes(ty, &tensors[at].bytes()[..ty.elements() * ty.element().width()]),
            };
            self.results.iter().map(result).collect()
        };
        self.devices.iter().map(own).collect()
    }
}
