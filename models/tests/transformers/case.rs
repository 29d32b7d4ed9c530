//! One recording, and how a graph is run against it.

use std::fs;
use std::path::{Path, PathBuf};

use safetensors::{Dtype, SafeTensors};
use shardwright_backends::cpu;
use shardwright_cluster::Cluster;
use shardwright_graph::ElementType::{BF16, F32, I32};
use shardwright_graph::eval::{Tensor, Tolerance, compare, evaluate};
use shardwright_graph::{Module, Type, verify};
use shardwright_models::{Architecture, CheckpointError, Config};
use shardwright_partitioner::{partition, propagate};
use shardwright_rewrite::{Options, inline, optimize};

pub type Tensors = Vec<(String, Tensor)>;

pub struct Case {
    folder: PathBuf,
    pub model: Architecture,
    pub weights: Vec<Tensor>,
    expected: Tensors,
}

impl Case {
    pub fn open(name: &str) -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/recorded").join(name);
        let model = config(&folder.join("config.json"));
        let weights = load(&model, &tensors(&folder.join("model.safetensors"))).unwrap();
        Self { expected: tensors(&folder.join("expected.safetensors")), folder, model, weights }
    }

    /// The model as today's `transformers` spells it.
    pub fn resaved(&self) -> Architecture {
        config(&self.folder.join("resaved.json"))
    }

    pub fn has_experts(&self) -> bool {
        self.model.layers.iter().any(|layer| layer.experts.is_some())
    }

    pub fn checkpoint(&self) -> Tensors {
        tensors(&self.folder.join("model.safetensors"))
    }

    /// The loss's gradient for each of the weights.
    pub fn gradients(&self) -> Vec<Tensor> {
        let gradients = self.expected.iter().filter(|(name, _)| name.contains('.')).cloned();
        load(&self.model, &Vec::from_iter(gradients)).unwrap()
    }

    pub fn expected(&self, name: &str) -> Tensor {
        self.expected.iter().find(|(other, _)| other == name).unwrap().1.clone()
    }
}

pub fn load(model: &Architecture, checkpoint: &[(String, Tensor)]) -> Result<Vec<Tensor>, CheckpointError> {
    let names: Vec<_> = checkpoint.iter().map(|(name, _)| name.clone()).collect();
    model.load_weights(&names, F32, |place| Ok(checkpoint[place].1.clone()))
}

/// The results of the reference evaluator, or, for a mesh of several devices, of the whole compiler.
pub fn run(module: Module, inputs: &[Tensor]) -> Vec<Tensor> {
    verify(&module).unwrap();
    if module.mesh.devices() == 1 {
        return evaluate(&module, inputs).unwrap();
    }
    let cluster = Cluster::ideal(module.mesh.devices());
    let (module, _) = optimize(&inline(module).unwrap(), &cluster, &Options::default());
    let (module, _) = partition(&module, &propagate(&module, &cluster).unwrap(), &cluster).unwrap();
    cpu::run(&module, inputs).unwrap()
}

#[track_caller]
pub fn assert_close(got: &Tensor, expected: &Tensor, what: &str) {
    if let Err(difference) = compare(got, expected, Tolerance::new(2e-5, 1e-4)) {
        panic!("{what}: {difference}");
    }
}

fn config(path: &Path) -> Architecture {
    let config = Config::parse(&fs::read_to_string(path).unwrap()).unwrap();
    assert!(config.notes.iter().all(|note| note.to_string().contains("left out")), "{:?}", config.notes);
    config.architecture
}

fn tensors(path: &Path) -> Tensors {
    let bytes = fs::read(path).unwrap();
    let views = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    let mut tensors = Vec::from_iter(views.map(|(name, view)| {
        let element = match view.dtype() {
            Dtype::BF16 => BF16,
            Dtype::F32 => F32,
            Dtype::I32 => I32,
            other => panic!("{name} is {other:?}"),
        };
        (name, Tensor::from_bytes(Type::new(view.shape(), element), view.data()).unwrap())
    }));
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    tensors
}
