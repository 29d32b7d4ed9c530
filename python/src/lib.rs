//! The native half of the Python package. Options arrive by name, and answers leave as JSON and as text.

use std::ffi::OsString;
use std::fmt::Display;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use clap::ValueEnum;
use pyo3::create_exception;
use pyo3::exceptions::{PyException, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::types::PyIterator;
use serde::Serialize;
use shardwright::graph::eval::Tensor;
use shardwright::graph::{ElementType, Type};
use shardwright::{Budget, Inputs, Options, QuantizeOptions, RunOptions, Variation};

create_exception!(shardwright, Error, PyException, "Bad input: a program, an option or a file.");

#[global_allocator]
static ALLOCATOR: shardwright::cli::Allocator = shardwright::cli::Allocator;

/// How often a long call looks for Ctrl-C and reports progress.
const TICK: Duration = Duration::from_millis(100);

/// Options by their names on the command line.
type Settings = Vec<(String, String)>;
/// An answer as JSON, and as text.
type Answer = (String, String);
/// An element type as StableHLO spells it, a shape, and the elements in row-major order.
type Array = (String, Vec<usize>, Vec<u8>);
/// An array with the name of its argument.
type Named = (String, Array);

#[pyclass(frozen)]
struct Program(Arc<shardwright::Program>);

#[pyclass(frozen)]
struct Plan {
    plan: shardwright::Plan,
    program: Arc<shardwright::Program>,
    options: Options,
}

#[pyclass(frozen)]
struct Sweep(shardwright::Sweep);

#[pymethods]
impl Program {
    #[staticmethod]
    fn open(py: Python, path: PathBuf) -> PyResult<Self> {
        Ok(Self(Arc::new(py.detach(|| shardwright::Program::open(path)).map_err(raise)?)))
    }

    #[staticmethod]
    fn of_text(name: String, text: &str) -> PyResult<Self> {
        Ok(Self(Arc::new(shardwright::Program::from_reader(name, text.as_bytes()).map_err(raise)?)))
    }

    fn warnings(&self) -> Vec<String> {
        self.0.warnings()
    }

    fn plan(&self, py: Python, settings: Settings, output: Option<PathBuf>) -> PyResult<Plan> {
        let options: Options = parse(&settings)?;
        let plan = work(py, &options, || match &output {
            Some(path) => shardwright::save_plan(&self.0, &options, path),
            None => shardwright::plan(&self.0, &options),
        })?;
        Ok(Plan { plan, program: self.0.clone(), options })
    }

    fn compile(&self, py: Python, stage: &str, settings: Settings) -> PyResult<(String, Option<String>)> {
        let (stage, options) = (choice(stage)?, parse(&settings)?);
        let compiled = work(py, &options, || shardwright::compile(&self.0, stage, &options))?;
        Ok((compiled.text, compiled.shortfall.map(|shortfall| shortfall.to_string())))
    }

    fn verify(&self, py: Python, settings: Settings) -> PyResult<Answer> {
        let options = parse(&settings)?;
        answer(&work(py, &options, || shardwright::verify(&self.0, &options))?)
    }

    fn explain(&self, py: Python, question: Settings, settings: Settings) -> PyResult<Answer> {
        let (question, options) = (parse(&question)?, parse(&settings)?);
        answer(&work(py, &options, || shardwright::explain(&self.0, &question, &options))?)
    }

    fn serve(&self, py: Python, workload: Settings, settings: Settings) -> PyResult<Answer> {
        let (workload, options) = (parse(&workload)?, parse(&settings)?);
        answer(&work(py, &options, || shardwright::serve(&self.0, &workload, &options))?)
    }

    fn run(&self, py: Python, inputs: Vec<Array>, backend: &str, settings: Settings) -> PyResult<Vec<Array>> {
        let (run, options) = (RunOptions { backend: choice(backend)?, ..RunOptions::default() }, parse(&settings)?);
        let inputs = Inputs::Tensors(inputs.into_iter().map(tensor).collect::<PyResult<_>>()?);
        let program = self.0.clone();
        let run = work_apart(py, options, move |options| shardwright::run(&program, inputs, &run, options))?;
        Ok(run.outputs.iter().map(array).collect())
    }

    fn quantize(
        &self,
        py: Python,
        samples: Py<PyIterator>,
        asked: Settings,
        narrow_weights: bool,
        settings: Settings,
    ) -> PyResult<(Answer, String, Vec<Named>)> {
        let (asked, options): (_, Options) = (QuantizeOptions { narrow_weights, ..parse(&asked)? }, parse(&settings)?);
        // What the iterator raises reaches the caller as it is.
        let mut raised = None;
        let next = || {
            if options.watch.stop.load(Ordering::Relaxed) {
                return Some(Err(io::ErrorKind::Interrupted.into()));
            }
            let sample = Python::attach(|py| Some(samples.bind(py).clone().next()?.and_then(|item| inputs(&item))))?;
            Some(sample.map_err(|error| {
                raised = Some(error);
                io::ErrorKind::Other.into()
            }))
        };
        let done = work(py, &options, || shardwright::quantize(&self.0, std::iter::from_fn(next), &asked, &options));
        let done = raised.map_or(done, Err)?;
        let weights = done.weights.iter().map(|(name, weight)| (name.clone(), array(weight))).collect();
        Ok((answer(&done)?, done.text, weights))
    }

    fn sweep(
        &self,
        py: Python,
        vary: Vec<(String, Vec<String>)>,
        workload: Option<Settings>,
        settings: Settings,
        progress: &Bound<PyAny>,
    ) -> PyResult<Sweep> {
        let (options, (done, total)): (Options, (AtomicUsize, AtomicUsize)) = (parse(&settings)?, <_>::default());
        let workload = workload.as_ref().map(parse).transpose()?;
        let variations: Vec<_> = vary.into_iter().map(|(name, values)| Variation { name, values }).collect();
        let count = |so_far, all| _ = (done.fetch_max(so_far, Ordering::Relaxed), total.swap(all, Ordering::Relaxed));
        let tell = || progress.call1((done.load(Ordering::Relaxed), total.load(Ordering::Relaxed))).map(drop);
        let sweep = watch(
            py,
            &options,
            || shardwright::sweep(&self.0, &variations, workload.as_ref(), &options, &count),
            tell,
        )?;
        tell().map(|()| Sweep(sweep))
    }
}

#[pymethods]
impl Plan {
    fn summary(&self) -> PyResult<Answer> {
        answer(&self.plan.summary)
    }

    fn boundary(&self) -> PyResult<String> {
        serde_json::to_string(&self.plan.boundary().map_err(raise)?).map_err(refuse)
    }

    fn partitioned(&self, py: Python) -> PyResult<String> {
        work(py, &self.options, || self.plan.partitioned())
    }

    fn propagated_seconds(&self, py: Python) -> PyResult<Option<f64>> {
        work(py, &self.options, || self.plan.propagated_seconds(&self.program, &self.options))
    }

    fn report(&self, py: Python) -> String {
        py.detach(|| self.plan.report_html())
    }

    fn write_report(&self, py: Python, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.plan.write_report(&path)).map_err(raise)
    }

    fn write_trace(&self, py: Python, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.plan.write_trace(&path)).map_err(raise)
    }

    fn check(&self, limits: Settings, file: Option<PathBuf>) -> PyResult<Answer> {
        let file = file.map(Budget::open).transpose().map_err(raise)?;
        answer(&parse::<Budget>(&limits)?.or(file.unwrap_or_default()).check(&self.plan))
    }

    fn diff(&self, py: Python, after: &Self, tolerance: Settings) -> PyResult<(Answer, String)> {
        let tolerance = parse(&tolerance)?;
        let diff = py.detach(|| shardwright::diff(&self.plan, &after.plan, &tolerance));
        Ok((answer(&diff)?, diff.markdown()))
    }
}

#[pymethods]
impl Sweep {
    fn answer(&self) -> PyResult<Answer> {
        answer(&self.0)
    }

    fn plot(&self) -> String {
        self.0.plot()
    }

    fn write_plot(&self, path: PathBuf) -> PyResult<()> {
        self.0.write_plot(&path).map_err(raise)
    }

    fn write_csv(&self, path: PathBuf) -> PyResult<()> {
        self.0.write_csv(&path).map_err(raise)
    }
}

#[pyfunction]
fn listing(topic: Option<&str>) -> PyResult<Answer> {
    answer(&shardwright::list(topic.map(choice).transpose()?).map_err(raise)?)
}

#[pyfunction]
fn chip_kind(cluster: String) -> PyResult<String> {
    let cluster =
        shardwright::open_cluster(&Options { cluster: Some(cluster), ..Options::default() }).map_err(raise)?;
    Ok(format!("{:?}", cluster.chip().kind).to_lowercase())
}

#[pyfunction]
fn main(py: Python, words: Vec<OsString>) -> u8 {
    py.detach(|| shardwright::cli::main(words))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("Error", module.py().get_type::<Error>())?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<Program>()?;
    module.add_class::<Plan>()?;
    module.add_class::<Sweep>()?;
    module.add_function(wrap_pyfunction!(listing, module)?)?;
    module.add_function(wrap_pyfunction!(chip_kind, module)?)?;
    module.add_function(wrap_pyfunction!(main, module)?)
}

fn work<T: Send>(
    py: Python,
    options: &Options,
    job: impl FnOnce() -> Result<T, shardwright::Error> + Send,
) -> PyResult<T> {
    watch(py, options, job, || Ok(()))
}

/// Like [`work`], for a job that may never end and cannot be stopped. Ctrl-C leaves it to itself.
fn work_apart<T: Send + 'static>(
    py: Python,
    options: Options,
    job: impl FnOnce(&Options) -> Result<T, shardwright::Error> + Send + 'static,
) -> PyResult<T> {
    let ((sender, mut receiver), stop) = (mpsc::channel(), options.watch.stop.clone());
    let pool = pool()?;
    pool.spawn(move || _ = sender.send(job(&options)));
    loop {
        match wait(py, &mut receiver) {
            Some(outcome) => return outcome,
            None => py.check_signals().inspect_err(|_| stop.store(true, Ordering::Relaxed))?,
        }
    }
}

/// Runs `job` without the GIL, and calls `tick` now and then. Ctrl-C stops its search.
fn watch<T: Send>(
    py: Python,
    options: &Options,
    job: impl FnOnce() -> Result<T, shardwright::Error> + Send,
    tick: impl Fn() -> PyResult<()>,
) -> PyResult<T> {
    let (sender, mut receiver) = mpsc::channel();
    pool()?.in_place_scope(|scope| {
        scope.spawn(move |_| _ = sender.send(job()));
        let mut interruption = Ok(());
        loop {
            if let Some(outcome) = wait(py, &mut receiver) {
                return interruption.and(outcome);
            }
            interruption = interruption.and_then(|()| py.check_signals()).and_then(|()| tick());
            options.watch.stop.fetch_or(interruption.is_err(), Ordering::Relaxed);
        }
    })
}

/// Threads for one call, since those of a lasting pool would be missing after Python forks.
fn pool() -> PyResult<rayon::ThreadPool> {
    // Without a handler, a panic in a job that nobody joins would abort Python.
    let builder = rayon::ThreadPoolBuilder::new().stack_size(shardwright::cli::STACK_BYTES).panic_handler(drop);
    builder.build().map_err(refuse)
}

/// A job's outcome, if it comes within a tick.
fn wait<T: Send>(py: Python, receiver: &mut mpsc::Receiver<Result<T, shardwright::Error>>) -> Option<PyResult<T>> {
    match py.detach(move || receiver.recv_timeout(TICK)) {
        Ok(outcome) => Some(outcome.map_err(raise)),
        Err(mpsc::RecvTimeoutError::Disconnected) => Some(Err(PyRuntimeError::new_err("a worker failed"))),
        Err(mpsc::RecvTimeoutError::Timeout) => None,
    }
}

fn parse<T: clap::Args + Default>(settings: &Settings) -> PyResult<T> {
    let mut parsed = T::default();
    let settings = settings.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    shardwright::set_options(&mut parsed, settings).map(|()| parsed).map_err(refuse)
}

fn choice<T: ValueEnum>(name: &str) -> PyResult<T> {
    T::from_str(name, true).map_err(|_| {
        let known = T::value_variants().iter().filter_map(T::to_possible_value);
        let known: Vec<_> = known.map(|value| value.get_name().to_owned()).collect();
        refuse(format!("`{name}` is not one of {}", known.join(", ")))
    })
}

fn tensor((element, shape, bytes): Array) -> PyResult<Tensor> {
    let element: ElementType = element.parse().map_err(|_| refuse(format!("StableHLO has no type {element}")))?;
    Tensor::from_bytes(Type::new(&shape, element), &bytes).map_err(refuse)
}

fn array(tensor: &Tensor) -> Array {
    (tensor.element().to_string(), tensor.shape().to_vec(), tensor.bytes().to_vec())
}

/// A file's path, or a list of arrays.
fn inputs(sample: &Bound<PyAny>) -> PyResult<Inputs> {
    if let Ok(path) = sample.extract() {
        return Ok(Inputs::File(path));
    }
    sample.extract::<Vec<Array>>()?.into_iter().map(tensor).collect::<PyResult<_>>().map(Inputs::Tensors)
}

fn answer(answer: &(impl Serialize + Display)) -> PyResult<Answer> {
    Ok((serde_json::to_string(answer).map_err(refuse)?, shardwright::with_relative_paths(&answer.to_string())))
}

fn raise(error: shardwright::Error) -> PyErr {
    refuse(error.render().trim_start_matches("error: "))
}

fn refuse(message: impl Display) -> PyErr {
    Error::new_err(message.to_string())
}
